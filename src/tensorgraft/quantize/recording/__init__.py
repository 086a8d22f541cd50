"""Running the float model on samples, and measuring its tensors. `collect` is the way in."""
