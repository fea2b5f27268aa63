"""ONNX to ONNX: a small vocabulary for graphs, and the rewrites, one a file, which `rewrites` runs in order."""
