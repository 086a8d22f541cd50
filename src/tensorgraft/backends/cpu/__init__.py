"""The CPU backend: vector kernels, generated from the layer IR as LLVM IR."""
