"""Programs written back to ONNX: for ONNX Runtime's integer kernels, as a simulation, or as Q/DQ."""
