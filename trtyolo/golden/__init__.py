"""The reference decoder: NumPy only, and written to be read.

A head's output goes through `layout` (what do the axes mean?), `logits` (the arithmetic of boxes),
`nms` (which boxes survive?) and `restore` (back to the image's pixels).
"""

from trtyolo.golden.decode import decode_yolo_output

__all__ = ["decode_yolo_output"]
