"""Partitioning a trace, exporting its regions to ONNX, and checking the export."""
