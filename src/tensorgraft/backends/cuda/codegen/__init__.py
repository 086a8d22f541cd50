"""Writing the Triton functions that kernels call for each element."""
