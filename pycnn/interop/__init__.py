"""Working with other frameworks: PyTorch's custom ops, and export to ONNX."""
