"""PyTorch models: engines for what can be compiled, and PyTorch for the rest."""
