"""What quantizing each tensor would do to the detections, for every range that it might be given, and so
which layers stay in float.

With g the gradient of a random sum of the outputs (see `random_seeds`), an error e in a tensor costs (g . e)**2 on
average. For a range of +-limit, e has two parts:

    rounding   independent from value to value, so it costs   sum(g**2) * (limit / 127)**2 / 12
    clipping   one-sided, on values that go together:         sum(g * (x - clip(x)))**2

So one backward pass an image prices every range of every tensor. The mean squared error of the tensor itself is
no substitute: most of a tensor is background, and its largest values are often just what finds an object.
"""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families import classifier, grid_family_of
from trtyolo.model.head import Decoded, Head
from trtyolo.precision.gradients import backpropagate
from trtyolo.precision.layers import Layer, Site, quantizable, share_of_macs, sites_of
from trtyolo.precision.network import Values, runner
from trtyolo.precision.qdq import LEVELS, SMALLEST_SCALE
from trtyolo.surgery.graph import Graph

# The leading bits of a float are a histogram bin that needs no range in advance: sign, exponent, and 16 steps.
_DROPPED_BITS = 19
_BINS = 2 ** (32 - _DROPPED_BITS)
_FIRST, _LAST = np.array([SMALLEST_SCALE * (LEVELS + 1), 2**16], np.float32).view(np.uint32) >> _DROPPED_BITS
_EDGES = (np.arange(_FIRST, _LAST + 1, dtype=np.uint32) << _DROPPED_BITS).view(np.float32).astype(np.float64)

SCALES = (_EDGES[:-1] / LEVELS).astype(np.float16)
"""Those that are tried. FP16 holds them exactly, so the model rounds just as calibration did."""
_CLIPPING = 4
"""Clipping lowers scores in every layer alike, so its errors add up between layers where those of rounding cancel."""


def measure_sensitivity(graph: Graph, head: Head, sites: Iterable[Site], images: Iterable[Array]) -> dict[Site, Array]:
    """For each site, the cost of each of `SCALES`, summed over the images."""
    run = runner(graph, (tensor.name for node in graph.nodes for tensor in node.outputs))
    sums = {site: np.zeros((2, len(SCALES))) for site in sites}
    random, objects, weighted = np.random.default_rng(0), 0.0, 0.0
    for image in images:
        values = run(image) | {"images": image}
        seeds, seen = random_seeds(values, head, random)
        wanted = ((site, gradient) for site, gradient in backpropagate(graph, values, seeds) if site in sums)
        # It stops at the first convolution, so the steps before that need no rule.
        costs = {site: cost_by_scale(values[site.tensor], gradient) for site, gradient in islice(wanted, len(sums))}
        values.clear()  # Before the next image's are made.
        # The network is unsteady on a few images, whose rounding would outweigh all the rest. So for rounding an
        # image counts by the objects in it. Against clipping each keeps its full say.
        weight = seen / (sum(cost.sum(axis=0).min() for cost in costs.values()) + 1e-30)
        objects, weighted = objects + seen, weighted + weight * seen
        for site, cost in costs.items():
            sums[site] += cost * [[weight], [1]]
    return {site: rounding * (objects / weighted) + clipping for site, (rounding, clipping) in sums.items()}


def cost_by_scale(values: Array, gradient: Array) -> Array:
    """[2, scales]: the cost of rounding, and that of clipping."""
    gradient = gradient.ravel()
    rounding = float(np.einsum("i,i", gradient, gradient)) * SCALES.astype(np.float64) ** 2 / 12
    positive, negative = np.bincount(values.ravel().view(np.uint32) >> _DROPPED_BITS, gradient, _BINS).reshape(2, -1)
    pull = (positive - negative)[_FIRST:_LAST]
    centres = (_EDGES[:-1] + _EDGES[1:]) / 2
    clipping = _sums_from(pull * centres) - _sums_from(pull) * _EDGES[:-1]
    # One random sum can pass through zero by chance, but clipping more is never safer.
    return np.stack([rounding, _CLIPPING * np.maximum.accumulate(clipping[::-1] ** 2)[::-1]])


def best_scales(sensitivity: dict[Site, Array], groups: list[list[Site]]) -> dict[Site, int]:
    """For each site, the index of the scale that costs its group least. Of equal ones, the widest."""
    best: dict[Site, int] = {}
    for group in groups:
        total = np.sum([sensitivity[site] for site in group], axis=0)
        best |= dict.fromkeys(group, len(total) - 1 - int(total[::-1].argmin()))
    return best


def _sums_from(values: Array) -> Array:
    return np.cumsum(values[::-1])[::-1]


INT8_SHARE = 0.9
"""Of the convolutions' multiply-adds."""
_ISLAND = 0.01
"""The GPU reformats a tensor into and out of each run of float layers. A new run is priced as this share of MACs."""


def choose_int8(graph: Graph, layers: list[Layer], sensitivity: dict[Site, Array]) -> list[Layer]:
    """Move layers to float one at a time, since each move frees scales that were shared."""
    int8 = quantizable(layers)
    while True:
        spare = share_of_macs(int8, layers) - INT8_SHARE
        costs = {
            site: sensitivity[site][index] for site, index in best_scales(sensitivity, sites_of(graph, int8)).items()
        }
        floats = [layer for layer in layers if layer not in int8]
        worth = {}
        for layer in int8:
            if (price := share_of_macs([layer], layers)) <= spare:
                joins = any(other.key in layer.above or layer.key in other.above for other in floats)
                gain = sum(costs.get(site, 0) for site in layer.sites)
                worth[layer] = gain / (price if joins else price + _ISLAND)
        if not worth:
            return int8
        int8.remove(max(worth, key=worth.__getitem__))


_EDGE = 5.0
"""An edge that is off by 4% of its box weighs as much as a score that is off by 0.2 logits."""
_EXTRAS = 4.0
"""So do masks, keypoints or angles that are off by 5%."""
_SURE = 0.25
"""A sigmoid is flat where it is sure, but such a detection must not go unprotected."""


def random_seeds(outputs: Values, head: Head, random: np.random.Generator) -> tuple[Values, float]:
    """Seeds for backpropagation, such that the mean of sum(seed * error)**2 is the weighted squared error;
    and about how many anchors see an object.

    The unit is one logit of a confident score. An anchor counts in proportion to its score, so that the thousands
    that see only background do not drown the few that see an object.
    """
    if head.task == "classify":
        return {"raw_scores": classifier.seeds(outputs["raw_scores"], random).astype(np.float32)}, 1.0

    def noise(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def relative(values: Array, weight: Array) -> Array:
        energy = np.sum(weight * values**2) + 1e-12
        return noise(*values.shape) * np.sqrt(weight * (best.sum() / energy)) * _EXTRAS

    boxes, scores = outputs["raw_boxes"][0], outputs["raw_scores"][0]  # [channels, A]
    decoded = isinstance(head.boxes, Decoded)
    classes = np.clip(scores, 1e-9, 1 - 1e-4) if decoded else _sigmoid(scores)
    family = grid_family_of(head)
    objectness = family.objectness(boxes)
    best = classes.max(axis=0) * objectness
    seeds = {
        "raw_boxes": family.box_seeds(boxes, head, _EDGE, random) * np.sqrt(best),
        "raw_scores": noise(*classes.shape) * np.sqrt(classes * objectness) * np.maximum(1 - classes, _SURE),
    }
    seen = float(np.sum(seeds["raw_scores"] ** 2))
    if decoded:  # Its scores have passed their sigmoid, whose slope this takes out again.
        seeds["raw_scores"] /= classes * (1 - classes)
    for name, weight in ("raw_extras", best), ("protos", np.ones(1, np.float32)):
        if name in outputs:
            seeds[name] = relative(outputs[name][0], weight)
    return {name: seed[None].astype(np.float32) for name, seed in seeds.items()}, seen


def _sigmoid(logits: Array) -> Array:
    """Never quite zero, since gradients would then sink into subnormal numbers, which CPUs are slow at."""
    return 1 / (1 + np.exp(-np.maximum(logits, -20)))
