"""How each ONNX operator becomes layers: one table, filled by a module for each family."""
