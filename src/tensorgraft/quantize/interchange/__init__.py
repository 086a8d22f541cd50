"""Scales in the formats of other tools: Q/DQ ONNX and TensorRT's calibration cache."""
