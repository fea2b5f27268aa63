"""How much an error in each of the network's outputs matters to the detections.

The unit is one logit of a confident score. An anchor counts in proportion to its score, so that the thousands
that see only background do not drown the few that see an object.
"""

import numpy as np

from trtyolo.core.types import Array
from trtyolo.families import family_of
from trtyolo.model.head import Head
from trtyolo.precision.network import Values

_EDGE = 5.0
"""An edge that is off by 4% of its box weighs as much as a score that is off by 0.2 logits."""
_EXTRAS = 4.0
"""So do masks, keypoints or angles that are off by 5%."""
_SURE = 0.25
"""A sigmoid is flat where it is sure, but such a detection must not go unprotected."""


def random_seeds(outputs: Values, head: Head, random: np.random.Generator) -> Values:
    """Seeds for backpropagation, such that the mean of sum(seed * error)**2 is the weighted squared error."""

    def noise(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def relative(values: Array, weight: Array) -> Array:
        energy = np.sum(weight * values**2) + 1e-12
        return noise(*values.shape) * np.sqrt(weight * (best.sum() / energy)) * _EXTRAS

    boxes, classes = outputs["raw_boxes"][0], _sigmoid(outputs["raw_scores"][0])  # [channels, A]
    family = family_of(head)
    objectness = family.objectness(boxes)
    best = classes.max(axis=0) * objectness
    seeds = {
        "raw_boxes": family.box_seeds(boxes, head, _EDGE, random) * np.sqrt(best),
        "raw_scores": noise(*classes.shape) * np.sqrt(classes * objectness) * np.maximum(1 - classes, _SURE),
    }
    for name, weight in ("raw_extras", best), ("protos", np.ones(1, np.float32)):
        if name in outputs:
            seeds[name] = relative(outputs[name][0], weight)
    return {name: seed[None].astype(np.float32) for name, seed in seeds.items()}


def _sigmoid(logits: Array) -> Array:
    """Never quite zero, since gradients would then sink into subnormal numbers, which CPUs are slow at."""
    return 1 / (1 + np.exp(-np.maximum(logits, -20)))
