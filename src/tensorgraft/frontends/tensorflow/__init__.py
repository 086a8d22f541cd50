"""TensorFlow's models: frozen to one flat graph, then turned into ONNX by tf2onnx."""
