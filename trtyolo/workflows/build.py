"""`build`: each precision of a model as an engine, probed and perhaps verified before it is written."""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from trtyolo.conversion import build_and_probe, prepare_each
from trtyolo.core.files import output_path
from trtyolo.core.outputs import BUILD_LOG, claim_outputs
from trtyolo.core.reporting import Progress, silent
from trtyolo.core.types import PathLike
from trtyolo.engine.backend import Toolchain, choose_toolchain, full_log
from trtyolo.engine.builder import RTX_INT8
from trtyolo.engine.files import Engine, Manifest, engine_outputs, model_files
from trtyolo.engine.recipes import load_recipe
from trtyolo.errors import ParityError, TrtyoloError
from trtyolo.media.datasets import gather_images
from trtyolo.media.images import Picture
from trtyolo.model.description import Description
from trtyolo.model.onnx_file import description_of, load_model, save_model
from trtyolo.model.options import BuildOptions, ExportOptions, GraphOptions
from trtyolo.parity.result import Parity
from trtyolo.parity.verify import verify
from trtyolo.precision.int8 import has_qdq
from trtyolo.runtime.probe import Probe

_warn = logging.getLogger("trtyolo").warning


class Built(NamedTuple):
    path: Path
    manifest: Manifest
    parity: Parity | None
    probe: Probe | None

    @property
    def failure(self) -> str | None:
        if self.probe is not None and not self.probe:
            return str(self.probe)
        return None if self.parity is None or self.parity else repr(self.parity)

    @property
    def written(self) -> bool:
        return self.failure is None


def build(model: PathLike, output: PathLike | None = None, **options: Any) -> list[Built]:
    """Write an engine and its description for each precision. Raises `ParityError` if any fails a check.

    Args:
        model: a stock export, converted to FP16 unless told otherwise; or a converted model, which keeps its own.
        output: a file or a folder. With several precisions, each one's name goes before the suffix.
        recipe: a TOML file or a shipped recipe's name. Other options override it.
        precision: one or several.
        backend, target: which library builds, and for which compute capabilities.
        images: verify each engine on these before it is written.
        force: replace files that are not earlier engines.
        options: the rest are the fields of `model.options.BuildOptions`, which include those of `convert`.
    """
    built = list(build_each(model, output, **options))
    if failures := [one.failure for one in built if one.failure]:
        raise ParityError("\n".join(failures))
    return built


def build_each(
    model: PathLike,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    force: bool = False,
    progress: Progress = silent,
    **keywords: Any,
) -> Iterator[Built]:
    written = load_recipe(recipe) if recipe else {}
    about, source = written.pop("about", "its target"), load_model(model)
    if description_of(source, model):  # Its shape is settled, and the recipe only says where and how to build.
        written |= dict.fromkeys(one.name for one in fields(GraphOptions))
    options = BuildOptions.of(written, keywords)
    by_name = keywords.get("precision") is not None
    precisions = (options.precisions if by_name else _suitable(options, source, model)) or [None]
    paths = _output_paths(Path(model), output, recipe, precisions)
    outputs = [*chain.from_iterable(map(engine_outputs, paths.values())), (options.log, BUILD_LOG)]
    claim_outputs(outputs, chain(model_files(model), filter(None, [recipe])), force)
    toolchain = _toolchain(options, recipe, about)
    if toolchain.backend == "rtx" and "int8" in paths and len(paths) > 1 and not by_name:
        _warn("Leaving out the recipe's int8: %s --precision int8 builds it all the same.", RTX_INT8)
        del paths["int8"]
        options = replace(options, calibrate=None, keep_float=None)
    elif "int8" not in paths:  # A recipe's INT8 options are dropped, and the user's are passed on to be refused.
        options = replace(options, calibrate=keywords.get("calibrate"), keep_float=keywords.get("keep_float"))
    pictures = None if options.images is None else gather_images(options.images, "val")
    if pictures and description_of(source, model):  # Said before the build, which can take many minutes.
        raise TrtyoloError(f"{model} is already converted, and --images compares with the stock export. Give that.")

    prepared = prepare_each(source, str(model), list(paths), options, progress)
    with full_log(toolchain.trt, options.log):
        for converted, path in zip(prepared, paths.values(), strict=True):
            engine, probe = build_and_probe(source, str(model), converted, toolchain, options, progress)
            built = Built(path, engine.manifest, None, probe)
            if pictures and built.written:
                stock = options.given(ExportOptions)
                candidate = converted.model if toolchain.device is None else engine
                built = built._replace(parity=_verify(model, candidate, engine.description, pictures, stock, progress))
            if built.written:
                engine.save(path)
            yield built


def _toolchain(options: BuildOptions, recipe: PathLike | None, about: str) -> Toolchain:
    try:
        return choose_toolchain(options.backend or "auto", options.target)
    except TrtyoloError as error:
        if recipe is None:
            raise
        raise TrtyoloError(f"This machine cannot build the recipe {recipe}: run it on {about}.\n{error}") from None


def _suitable(options: BuildOptions, source: onnx.ModelProto, label: PathLike) -> list[Any]:
    """Those of a recipe's precisions that suit this model. With none, the model decides."""
    converted, precisions = description_of(source, label), options.precisions
    if has_qdq(source) or (converted and converted.precision != "fp32"):
        return []
    if "int8" in precisions and len(precisions) > 1 and options.calibrate is None:
        _warn("Leaving out the recipe's int8, which needs --calibrate IMAGES.")
        precisions.remove("int8")
    return precisions


def _output_paths(
    model: Path, output: PathLike | None, recipe: PathLike | None, precisions: list[Any]
) -> dict[Any, Path]:
    name = ".".join([model.stem, *([Path(recipe).stem] if recipe else []), "engine"])
    path = output_path(output, name)
    return {one: path if len(precisions) == 1 else path.with_suffix(f".{one}{path.suffix}") for one in precisions}


def _verify(
    stock: PathLike,
    candidate: Engine | onnx.ModelProto,
    description: Description,
    pictures: list[Picture],
    options: dict[str, Any],
    progress: Progress,
) -> Parity:
    """The candidate is the engine if this machine's GPU runs it, and otherwise the graph that it came from."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(candidate, Engine):
            candidate.save(path := Path(folder, f"{description.precision}.engine"))
        else:
            save_model(candidate, path := Path(folder, f"{description.precision}.onnx"))
        parity = verify(stock, path, pictures, progress=progress, **options)
    return replace(parity, verdicts=[replace(verdict, candidate=path.name) for verdict in parity.verdicts])
