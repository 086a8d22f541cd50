"""MXNet's operators as ONNX nodes, in terms that hold for any shape and rank."""
