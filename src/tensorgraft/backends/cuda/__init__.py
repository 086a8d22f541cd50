"""The GPU backend: Triton kernels, compiled ahead of time and chosen by timing."""
