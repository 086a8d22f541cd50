"""Running generated code on the CPU: instruction sets, LLVM, the thread pool and the executor."""
