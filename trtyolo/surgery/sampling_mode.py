"""Leave bilinear sampling unnamed, which is the default in every opset.

Opset 20 renamed GridSample's mode from "bilinear" to "linear". TensorRT 10.1's parser knows only the old name, and
for any that it does not know it samples the nearest value, without a word.
"""

from trtyolo.surgery.state import Surgery


def unname_sampling_mode(job: Surgery) -> None:
    """Needs the graph in its final opset."""
    for node in job.graph.nodes:
        if node.op == "GridSample" and node.attrs.get("mode") == "linear":
            del node.attrs["mode"]
