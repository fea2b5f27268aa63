"""Recipes: the options of `build` for one target, kept in a TOML file."""

import difflib
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_origin

import msgspec

from trtyolo.core.files import read_text, refuse_newer
from trtyolo.core.types import PathLike
from trtyolo.errors import TrtyoloError, check_choice
from trtyolo.model.canvas import is_shape
from trtyolo.model.options import BuildOptions
from trtyolo.urls import is_url

FORMAT = 1

_FIELDS = {one.name: one for one in fields(BuildOptions)}
_OWN_KEYS = {"format": int, "about": str}


def shipped_recipes() -> dict[str, Path]:
    """In a wheel they lie beside this file, and in a checkout in `engines/`."""
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[1] / "engines"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_recipe(recipe: PathLike) -> dict[str, Any]:
    """A recipe's options, by its path or the name of a shipped one. Its paths are relative to it."""
    shipped = shipped_recipes()
    path = Path(recipe) if os.path.isfile(recipe) else shipped.get(str(recipe).lower().removesuffix(".toml"))
    if path is None:
        raise TrtyoloError(f"There is no recipe {recipe}. Give a TOML file, or one of: {', '.join(shipped)}.")
    try:
        written = msgspec.toml.decode(read_text(path, "recipe"))
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise TrtyoloError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    if isinstance(found := written.get("format"), int):
        refuse_newer(str(path), found, FORMAT)

    options = dict(_checked(key, value, path) for key, value in written.items())
    if len(options) < len(written):
        twice = next(key for key in written if "-" in key and key.replace("-", "_") in written)
        raise TrtyoloError(f"{path} sets {twice} twice, with - and with _. Remove one.")
    options.pop("format", None)
    return options


def _checked(written: str, value: object, path: Path) -> tuple[str, Any]:
    key, known = written.replace("-", "_"), sorted([*_FIELDS, *_OWN_KEYS])  # A key may be spelled as its flag is.
    if key not in known:
        near = difflib.get_close_matches(key.lower(), known, n=1)
        cure = f"Did you mean {near[0]!r}?" if near else f"The keys are: {', '.join(known)}."
        raise TrtyoloError(f"{path} has an unknown key {written!r}. {cure}")
    try:
        return key, msgspec.convert(value, _OWN_KEYS[key]) if key in _OWN_KEYS else _option(key, value, path.parent)
    except msgspec.ValidationError as error:
        raise TrtyoloError(f"In {path}, {written} is {value!r}. {error}.") from None


def _option(key: str, value: object, folder: Path) -> Any:
    flag = _FIELDS[key].metadata["flag"]
    if get_origin(flag) is Literal:
        check_choice(key, value, flag)
    if not _FIELDS[key].metadata["paths"]:
        return msgspec.convert(value, _FIELDS[key].type)
    if flag is Path:
        return folder / os.path.expanduser(msgspec.convert(value, str))
    places = msgspec.convert([value] if isinstance(value, str) else value, list[str])
    as_written = {place for place in places if key == "fit" and (is_shape(place) or is_url(place))}
    return [place if place in as_written else folder / os.path.expanduser(place) for place in places]
