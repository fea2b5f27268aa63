"""Settle what an export's input wants: its range, its order of channels, and how a picture is placed in it.

No file states these outright. The steps before the first convolution are kept, and show what is left for the caller to
do. The first layer shows the range: trained, its results vary by about one, and a range that is wrong makes that 255
times less or more. The rest is the custom of the project that the export comes from.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from trtyolo.core.types import Array, Size
from trtyolo.errors import TrtyoloError, UnsettledInputError
from trtyolo.families import FAMILIES
from trtyolo.families.head_layout import HeadLayout
from trtyolo.families.trace import Trace, is_channelwise
from trtyolo.media.generated import probe_images
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import ExportOptions
from trtyolo.model.preprocess import Preprocess
from trtyolo.surgery.graph import Graph, Node, UnknownGraph, constant, subgraph, to_model

_LEAST_RESPONSE, _MOST_RESPONSE = 0.04, 60
_UNIT, _BYTE = (255.0, 255.0, 255.0), (1.0, 1.0, 1.0)
_CORNER = Preprocess(resize="corner")
_BY_LIBREYOLO_FAMILY = {
    **dict.fromkeys(["yolo7", "yolo9", "yolo9_e2e"], _CORNER),
    **dict.fromkeys(["yolo2", "yolo3", "yolo4"], replace(_CORNER, pad=128)),
    "ppyoloe": Preprocess("stretch", mean=(123.675, 116.28, 103.53), scale=(58.395, 57.12, 57.375)),
}


@dataclass(frozen=True)
class ImageInput:
    """The export's own input, as its file declares it."""

    name: str
    dtype: np.dtype[Any]
    channels_last: bool
    batch: int
    """0 if it is dynamic, as is each side of `size_hw`."""
    size_hw: Size

    @staticmethod
    def of(model: onnx.ModelProto, label: str) -> "ImageInput":
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        shapes = [[max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim] for value in inputs]
        kinds = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.UINT8
        match shapes:
            case [[batch, 3, height, width] | [batch, height, width, 3]] if (
                inputs[0].type.tensor_type.elem_type in kinds
            ):
                dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
                return ImageInput(inputs[0].name, dtype, shapes[0][1] != 3, batch, (height, width))
        raise TrtyoloError(
            f"{label} takes {shapes}, not one [batch, 3, height, width] or [batch, height, width, 3] image "
            "of floats or bytes."
        )

    @property
    def fixed_hw(self) -> Size | None:
        return self.size_hw if all(self.size_hw) else None

    def feed(self, images: Array, preprocess: Preprocess) -> dict[str, Array]:
        """For resized uint8 NHWC BGR images."""
        planes = preprocess.normalize(images, self.dtype)
        return {self.name: np.ascontiguousarray(planes.transpose(0, 2, 3, 1)) if self.channels_last else planes}


def stem_of(graph: Graph) -> Graph:
    """A normalized export up to its first convolution's input and, after any batch normalization, its output."""
    first = next((node for node in graph.nodes if node.op == "Conv" and not _moves_pixels(node)), None)
    if first is None:
        raise UnknownGraph("it has no convolution")
    result = first.outputs[0]
    while result.outputs and is_channelwise(result.outputs[0]):
        result = result.outputs[0].outputs[0]
    return subgraph(graph, [first.inputs[0].name, result.name])


def _moves_pixels(convolution: Node) -> bool:
    """Exporters write a scaling, a change of channel order or YOLOv5's Focus as a convolution that mixes nothing."""
    weights = constant(convolution.inputs[1])
    return weights is not None and (len(weights) == 3 or np.count_nonzero(weights) == len(weights))


def custom_of(layout: HeadLayout, trace: Trace, metadata: Mapping[str, str]) -> tuple[Preprocess, str] | None:
    """How the export's own project feeds its network, and which project that is. None if nothing shows it."""
    if custom := _BY_LIBREYOLO_FAMILY.get(family := metadata.get("model_family", "")):
        return replace(custom, resize="centre") if metadata.get(
            "letterbox_pad"
        ) == "center" else custom, f"LibreYOLO's {family}"
    for family_file in FAMILIES:
        if found := family_file.custom(layout, trace):
            return found
    return None


def read_input(
    graph: Graph, entry: ImageInput, custom: tuple[Preprocess, str] | None, options: ExportOptions, label: str
) -> tuple[Preprocess, str]:
    """The preprocessing, and the evidence for it."""
    usual, project = custom or (Preprocess(), None)
    stem = stem_of(graph)
    (image,), shape = stem.inputs, stem.inputs[0].shape
    steps, first_layer = (
        cpu_session(to_model(subgraph(stem, [end.name])), label, optimize=False, threads=1) for end in stem.outputs
    )

    def run(session: Any, planes: Array) -> Array:
        return session.run(None, {image.name: np.broadcast_to(planes, shape).astype(np.float32)})[0][0]

    def seen(colour: Array) -> Array:
        """What the first convolution gets for the middle pixel of a plain picture."""
        planes = run(steps, colour.reshape(3, 1, 1))
        return planes[:, planes.shape[1] // 2, planes.shape[2] // 2]

    gain, order = _pixel_steps(seen)
    channels, why_channels = options.channels, "as given"
    if channels is None:
        if order not in ([0, 1, 2], [2, 1, 0]) or project is None:
            cause = "comes from no project that trtyolo knows" if project is None else "mixes its input's channels"
            raise UnsettledInputError(f"{label} {cause}, so it could take RGB or BGR. Give --channels rgb or bgr.")
        swapped = order == [2, 1, 0]
        channels = "bgr" if (usual.channels == "bgr") != swapped else "rgb"
        why_channels = (
            f"the graph reverses the {usual.channels.upper()} of {project}" if swapped else f"the custom of {project}"
        )

    planes = replace(usual, channels=channels, mean=(0, 0, 0), scale=_UNIT).normalize(
        probe_images((shape[2], shape[3]), 1)[0][None]
    )
    spread = [float(np.median(run(first_layer, planes * white).std(axis=(1, 2)))) for white in (1, 255)]
    mean, scale, why_range = _range(spread, gain, entry, usual, options, label)
    if not options.input_range:
        _refuse_centred(seen, 255 / scale[0], label)
    why_resize = "as given" if options.resize else f"the custom of {project or 'most'}"
    evidence = f"channels: {why_channels}; range: {why_range}; resize: {why_resize}"
    return as_given(replace(usual, channels=channels, mean=mean, scale=scale), options), evidence


def as_given(preprocess: Preprocess, options: ExportOptions) -> Preprocess:
    """With what the user has said of the input in place of what was found."""
    if white := options.input_range:
        mean, std = (
            np.array(values, float) * 255 / white for values in (options.mean or [0] * 3, options.std or [1] * 3)
        )
        preprocess = replace(preprocess, mean=tuple(mean.tolist()), scale=tuple(std.tolist()))
    if options.resize and options.resize != preprocess.resize:
        preprocess = replace(preprocess, resize=options.resize, margin=0)
    return replace(preprocess, channels=options.channels or preprocess.channels)


def _pixel_steps(seen: Callable[[Array], Array]) -> tuple[float, list[int]]:
    """By how much the steps before the first convolution scale a pixel, and in which order they leave its channels."""
    black, *colours = map(seen, np.vstack([np.zeros(3), np.eye(3)]))
    slopes = np.abs(np.array(colours) - black)  # [input channel, the convolution's channel]
    unmixed = (np.sort(slopes, axis=0)[1] <= slopes.max(axis=0) / 100).all()
    return float(slopes.max()), list(dict.fromkeys(slopes.argmax(axis=0).tolist())) if unmixed else []


def _refuse_centred(seen: Callable[[Array], Array], white: float, label: str) -> None:
    """Steps that lift even black well above zero were written for an input that has had a mean taken off."""
    black, bright = (seen(np.full(3, value)) for value in (0, white))
    if (np.minimum(black, bright) > np.abs(bright - black) / 4).all():
        raise UnsettledInputError(
            f"{label} adds to its input, as if a mean had been taken off. "
            "Give --input-range, with any --mean and --std."
        )


def _range(
    spread: list[float], gain: float, entry: ImageInput, usual: Preprocess, options: ExportOptions, label: str
) -> tuple[Any, Any, str]:
    """`spread` is that of the first layer's results where white is 1, and where it is 255."""
    if white := options.input_range:
        if entry.dtype == np.uint8 and (white != 255 or options.mean or options.std):
            raise TrtyoloError(f"{label} takes bytes, so its input runs from 0 to 255. Leave out --input-range.")
        return usual.mean, usual.scale, "as given"
    fitting = [
        scale for scale, one in zip((_UNIT, _BYTE), spread, strict=True) if _LEAST_RESPONSE <= one <= _MOST_RESPONSE
    ]
    if entry.dtype == np.uint8:
        scales, why = [_BYTE], "the input's type"
    elif not 0.1 < gain < 50:
        scales, why = [_BYTE if gain < 1 else _UNIT], f"the graph scales it by {gain:.3g}"
    elif any(usual.mean):
        return usual.mean, usual.scale, "its project's custom"
    elif usual.scale in fitting or usual.scale == _UNIT:
        scales, why = [usual.scale, _BYTE], "the first layer's response"
    else:  # Early YOLOX took a mean and a deviation, and so may any other network with its head.
        scales, why = [], ""
    if scale := next((scale for scale in scales if scale in fitting), None):
        return (0.0, 0.0, 0.0), scale, why
    raise UnsettledInputError(
        f"The range of {label}'s input cannot be told: its first layer's results vary by {spread[0]:.2g} for pixels "
        f"from 0 to 1 and by {spread[1]:.2g} for 0 to 255, where about 1 is usual. Give --input-range 1 or 255, "
        "and any --mean and --std that its own project applies."
    )
