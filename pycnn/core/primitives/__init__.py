"""The table of primitives. Each holds its forward problem, its gradient and its ONNX form.

Every other op is composed of these. Gradients are written in tensor ops, so they can be
differentiated again.
"""
