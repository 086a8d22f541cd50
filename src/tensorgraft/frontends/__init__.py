"""Model files in, ONNX graphs out."""
