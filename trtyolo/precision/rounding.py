"""Round each convolution's weights so that its output changes least, rather than each weight to the nearest.

Weights are rounded a column at a time, and the columns still to come make up for the error so far, as far as
their inputs are correlated with those already done (Frantar et al., GPTQ, 2022). The bias then takes up what is
left on average, which includes the rounding of the input.
"""

from collections.abc import Iterable, Mapping
from math import prod

import numpy as np

from trtyolo.core.types import Array
from trtyolo.precision.gradients import Window
from trtyolo.precision.layers import Layer, Site
from trtyolo.precision.network import matmul, runner
from trtyolo.precision.qdq import LEVELS, SMALLEST_SCALE, Weights, round_trip
from trtyolo.surgery.graph import Graph

_PATCHES = 256
"""From each image, for each layer."""
_WIDEST = 640
"""Columns are rounded in blocks of up to this many, since time and memory go with the square."""


def round_weights(
    graph: Graph, layers: list[Layer], scales: Mapping[Site, float], images: Iterable[Array]
) -> dict[str, Weights]:
    run = runner(graph, (layer.input.tensor for layer in layers))
    moments = {layer: _Moments(layer, scales[layer.input]) for layer in layers}
    random = np.random.default_rng(0)
    for values in map(run, images):
        for layer in layers:
            moments[layer].add(_patches(layer, values[layer.input.tensor], random))
    return {layer.key: _round(layer, moments.pop(layer)) for layer in layers}


def _patches(layer: Layer, source: Array, random: np.random.Generator) -> Array:
    """[channels, taps, N] of a layer's input, at random places."""
    _, _, height, width = shape = layer.node.outputs[0].shape
    y, x = np.divmod(np.sort(random.choice(height * width, min(_PATCHES, height * width), replace=False)), width)
    taps = Window.of(layer.node, layer.weights.shape[2:], source.shape, shape).taps(source)
    return np.stack([tap[0][:, y, x] for tap in taps], axis=1)


class _Moments:
    """Running sums over a layer's patches, each [groups, blocks, columns, ...]."""

    def __init__(self, layer: Layer, scale: float) -> None:
        columns = prod(layer.weights.shape[1:])
        width = next(width for width in range(min(columns, _WIDEST), 0, -1) if columns % width == 0)
        self.shape = layer.groups, columns // width, width
        self.scale, self.count = np.float32(scale), 0
        self.exact, self.rounded = np.zeros((2, *self.shape, 1))
        self.products = np.zeros((*self.shape, width), np.float32)

    def add(self, patches: Array) -> None:
        exact = patches.reshape(*self.shape, -1)
        rounded = round_trip(exact, self.scale)
        self.count += exact.shape[-1]
        self.exact += exact.sum(axis=-1, keepdims=True)
        self.rounded += rounded.sum(axis=-1, keepdims=True)
        self.products += matmul(rounded, _flip(rounded))

    def covariance(self) -> Array:
        """Damped, and the more so the fewer the patches, or the rounding would fit their accidents."""
        mean, squares = self.rounded / self.count, _diagonal(self.products) / self.count
        covariance = self.products / self.count - mean * _flip(mean)
        variance = _diagonal(covariance)
        variance += variance * (4 * self.shape[-1] / self.count) + squares / 1000 + self.scale**2 / 12
        return covariance


def _round(layer: Layer, moments: _Moments) -> Weights:
    groups, blocks, width = moments.shape
    weights = layer.weights.reshape(groups, -1, blocks, width).swapaxes(1, 2)  # [groups, blocks, outputs, columns]
    largest = np.abs(weights).max(axis=(1, 3), keepdims=True)
    scales = np.maximum(largest / LEVELS, SMALLEST_SCALE).astype(np.float16)
    integers = _round_in_turn(weights / scales, moments.covariance())
    shift = (weights @ moments.exact - (integers * scales) @ moments.rounded).sum(axis=1).ravel() / moments.count
    bias = shift + sum(tensor.values for tensor in layer.node.inputs[2:] if tensor.name)
    integers = integers.swapaxes(1, 2).reshape(layer.weights.shape)
    return Weights(integers.astype(np.int8), scales.ravel(), bias.astype(np.float32))


def _round_in_turn(weights: Array, covariance: Array) -> Array:
    """With covariance = L L', the error is |(weights - integers) L|**2, and L is triangular: go last to first."""
    lower = np.linalg.cholesky(covariance)
    pulls = _flip(lower / _diagonal(lower)[..., None, :]).copy()
    wanted = _flip(weights)
    integers, errors = np.zeros(wanted.shape), np.zeros(wanted.shape)
    for column in reversed(range(covariance.shape[-1])):
        this, done = np.s_[..., column : column + 1, :], np.s_[..., column + 1 :, :]
        target = wanted[this] + np.einsum("...ij,...jk->...ik", pulls[this][..., column + 1 :], errors[done])
        integers[this] = np.clip(np.rint(target), -LEVELS, LEVELS)
        errors[this] = wanted[this] - integers[this]
    return _flip(integers)


def _diagonal(matrices: Array) -> Array:
    """A view that can be written to."""
    return np.einsum("...ii->...i", matrices)


def _flip(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)
