"""Graph-building code that the ONNX and the PyTorch converters share. It imports neither."""
