"""Rewrites that bring an ONNX graph into the form the compiler reads."""
