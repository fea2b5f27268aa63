"""`trtyolo inspect`."""

from pathlib import Path
from typing import Any

from trtyolo.cli.console import one_line, say
from trtyolo.cli.convert import builder, summary
from trtyolo.cli.flags import Force, with_flags
from trtyolo.core.files import atomic_write, indented_json
from trtyolo.core.outputs import claim_outputs, json_report
from trtyolo.core.types import Size
from trtyolo.engine.files import StockEngine, is_engine, load_engine, model_files
from trtyolo.model.description import Description
from trtyolo.model.head import Head
from trtyolo.model.options import ExportOptions


@with_flags(ExportOptions)
def inspect(model: Path, /, *, json: Path | None = None, force: Force = False, **options: Any) -> None:
    """Show what a model is, and how that was determined.

    Args:
        model: A stock or converted ONNX model, or an engine.
        json: Also write the findings to this file.
    """
    claim_outputs([(json, json_report("a result of inspect", "kind", "summary"))], model_files(model), force)
    facts = _facts(model, ExportOptions.of(options))
    shown = {
        "family": facts["family"],
        "task": facts["task"],
        "input": str(facts["preprocess"]),
        "size": "{}x{}".format(*facts["size"]),
        "strides": ", ".join(map(str, facts["strides"]))
        or ("not recorded" if facts["kind"] == "stock engine" else "none"),
        "classes": facts["classes"],
    }
    say(f"{one_line(model)}: {facts['summary']}")
    for name, value in shown.items():
        how = facts["evidence"].get(name)
        say(f"  {name:8} {value}" + (f"  (from {how})" if how else ""))
    say(f"  {'names':8} " + ", ".join(f"{index}: {one_line(name)}" for index, name in enumerate(facts["class_names"])))
    if json:
        with atomic_write(json) as file:
            file.write(indented_json(facts))


def _facts(path: Path, options: ExportOptions) -> dict[str, Any]:
    if is_engine(path):
        if isinstance(engine := load_engine(path), StockEngine):
            about = f"an engine of Ultralytics' ({engine.description.precision}), decoded on the host"
            unknown = {"family": "not recorded", "evidence": {"task": "its metadata, as is the rest"}}
            return _described("stock engine", about, engine.description) | unknown
        manifest = engine.manifest
        about = f"an engine ({summary(manifest.model)}), built by {builder(manifest)}"
        return _described("engine", about, manifest.model) | {"engine": manifest}

    from trtyolo.model.onnx_file import description_of, load_model

    model = load_model(path)
    if description := description_of(model, path):
        return _described("converted", f"a converted model ({summary(description)})", description)

    from trtyolo.families.export import read_export

    stock = read_export(model, str(path), options)
    about = f"a stock export (opset {stock.trace.graph.opset}, batch {stock.batch})"
    return _common("stock", about, stock.head, stock.size_hw, stock.class_names) | {
        "preprocess": stock.preprocess,
        "evidence": stock.evidence,
    }


def _described(kind: str, about: str, description: Description) -> dict[str, Any]:
    facts = _common(kind, about, description.head, description.size_hw, description.class_names)
    return facts | {
        "evidence": {"family": "its stored description, as is the rest"},
        "description": description,
        "preprocess": description.preprocess,
    }


def _common(kind: str, about: str, head: Head, size_hw: Size, names: tuple[str, ...]) -> dict[str, Any]:
    from trtyolo.families import title_of

    return {
        "kind": kind,
        "summary": about,
        "family": title_of(head),
        "task": head.task,
        "size": size_hw,
        "strides": head.strides,
        "classes": head.classes,
        "class_names": names,
        "head": head,
    }
