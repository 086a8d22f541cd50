"""Operators that ONNX Runtime lacks: those that users add with `custom_op`, and a few of our own."""
