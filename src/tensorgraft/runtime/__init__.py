"""Running built models. Nothing here imports a compiler or a framework."""
