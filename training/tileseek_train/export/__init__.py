"""Export of a torch model to a verified ONNX bundle."""
