"""Cut an export at its last convolutions, and bring what is left to the opset that TensorRT takes."""

import onnx
import onnx_graphsurgeon as gs

from trtyolo.errors import TrtyoloError
from trtyolo.surgery.graph import OPSET, constant, reroute, subgraph, to_model
from trtyolo.surgery.normalize import normalize
from trtyolo.surgery.state import Surgery


def cut_head(job: Surgery) -> None:
    """Needs a normalized export, which it leaves alone. The new graph gives `ends` and any protos."""
    job.graph = subgraph(job.graph, [*job.ends, *filter(None, [job.protos])])


def set_opset(job: Surgery) -> None:
    body, size_hw = job.graph, tuple(job.graph.inputs[0].shape[2:])
    if body.opset in (OPSET, OPSET + 1):
        return
    # The converter copies all that it is given several times over, and has no use for the weights' values.
    weights = {name: one for name, one in body.tensors().items() if constant(one) is not None and len(one.shape) == 4}
    for name, tensor in weights.items():
        body.inputs.append(gs.Variable(name, tensor.dtype, tensor.shape))
        reroute(tensor, body.inputs[-1])
    try:
        model = onnx.version_converter.convert_version(to_model(body), OPSET + (body.opset > OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise TrtyoloError(
            f"Cannot bring {job.label} from opset {body.opset} to {OPSET} ({error}). Export it with opset {OPSET}."
        ) from None
    body = gs.import_onnx(model)
    for tensor in body.inputs[1:]:
        reroute(tensor, weights[tensor.name])
    body.inputs = body.inputs[:1]
    normalize(body, size_hw, job.label)
    job.graph = body
