"""Runs TensorRT engines through pycuda. Every module here imports with no CUDA package installed.

`executor` owns the `network`, the letterbox `kernel` and the slots. A `slot` uploads frames through its `staging`,
then runs the kernel, the network and the download as one CUDA graph.
"""
