"""Take frames as cameras and OpenCV give them: uint8 NHWC BGR, a quarter of the bytes of float input."""

import numpy as np

from trtyolo.errors import TrtyoloError
from trtyolo.surgery.graph import Graph, Node, reroute
from trtyolo.surgery.state import Surgery


def replace_input(job: Surgery) -> None:
    """The new input is called `images`, and only a cast reads it. A classic one is the export's own float NCHW."""
    ops, preprocess = job.ops, job.description.preprocess
    old = ops.graph.inputs.pop()
    batch, _, height, width = old.shape
    if job.description.classic:
        # The cast marks where reduced precision begins.
        image = ops.input("images", np.float32, old.shape).cast(np.float32)
    else:
        # TensorRT allows uint8 nowhere but in a cast.
        image = ops.input("images", np.uint8, [batch, height, width, 3]).cast(np.float32).transpose(0, 3, 1, 2)
        if preprocess.channels != "bgr":
            image = ops("Gather", image, np.array(preprocess.channel_order, np.int32), axis=1)
        if any(preprocess.mean):
            image = image - np.reshape(preprocess.mean, (1, 3, 1, 1))
        if len(set(preprocess.scale)) > 1:
            image = image / np.reshape(preprocess.scale, (1, 3, 1, 1))
        elif preprocess.scale[0] != 1:
            image = image / preprocess.scale[0]
    reroute(old, image.tensor)


def require_input_cast(graph: Graph) -> Node:
    """The cast that `replace_input` left."""
    readers = graph.inputs[0].outputs
    if [node.op for node in readers] != ["Cast"]:
        raise TrtyoloError("The converted model has been edited: its input is not cast. Start from the stock export.")
    return readers[0]
