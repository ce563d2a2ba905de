"""Ways to make a module of tensor ops: the builder, ONNX files and PyTorch models."""
