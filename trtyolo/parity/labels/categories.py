"""Which of the model's classes a dataset's category stands for."""

import re
from collections.abc import Collection, Mapping, Sequence

from trtyolo.errors import TrtyoloError

_UNLABELLED = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
COCO_IDS = [category for category in range(1, 91) if category not in _UNLABELLED]
"""COCO planned 91 categories and labelled these 80, which models number from 0."""


def map_categories(
    categories: Mapping[int, str], used: Collection[int], class_names: Sequence[str], source: str
) -> dict[int, int]:
    """Category id to class id: by name, or else by order where the counts agree and no name says otherwise.

    A category is left out only where the model's classes are all among the others.
    """
    by_name = _by_name(categories, class_names)
    numbered = list(class_names) == [str(index) for index in range(len(class_names))]
    covered = by_name.keys() >= set(used) or len(set(by_name.values())) == len(class_names)
    if covered and not numbered and len(set(class_names)) == len(class_names):
        return by_name
    # Roboflow puts an unused category 0 before the real ones.
    for order in sorted(categories), sorted(categories.keys() - ({0} - set(used))), COCO_IDS:
        by_order = {key: index for index, key in enumerate(order)}
        fits = len(order) == (len(class_names) or len(order)) and categories.keys() >= by_order.keys() >= set(used)
        if fits and (numbered or _agrees(by_order, by_name, class_names)):
            return by_order
    misfit = f"The {len(categories)} categories of {source} do not fit the model's {len(class_names)} classes"
    if numbered:
        raise TrtyoloError(f"{misfit}, which have no names to match by. List one category for each class, in order.")
    stranger = next((categories[key] for key in sorted(used) if key not in by_name), None)
    cause = "it has two of one name" if stranger is None else f"it has none called {stranger!r}"
    raise TrtyoloError(f"{misfit}: {cause}. Give the categories the model's names; `trtyolo inspect` lists them.")


def _by_name(categories: Mapping[int, str], class_names: Sequence[str]) -> dict[int, int]:
    """The very name comes before another spelling of it, since a model of letters has both `a` and `A`."""
    exact = {name: index for index, name in enumerate(class_names)}
    normalized = {_normalized(name): index for name, index in exact.items()}
    return {
        key: exact.get(name, normalized[_normalized(name)])
        for key, name in categories.items()
        if _normalized(name) in normalized
    }


def _agrees(by_order: Mapping[int, int], by_name: Mapping[int, int], class_names: Sequence[str]) -> bool:
    return all(class_names[by_order[key]] == class_names[by_name[key]] for key in by_name.keys() & by_order.keys())


def _normalized(name: str) -> str:
    """A hyphen between words is a space. One at an end, as in `B-`, is part of the name."""
    return " ".join(re.sub(r"_|\b-\b", " ", name).casefold().split())
