"""`trtyolo build`."""

from pathlib import Path
from typing import Any

from trtyolo.cli.console import progress_bars, say
from trtyolo.cli.convert import builder, say_quantization, summary
from trtyolo.cli.flags import Output, with_flags
from trtyolo.engine.files import manifest_path
from trtyolo.model.options import BuildOptions


@with_flags(BuildOptions)
def build(model: Path, /, *, output: Output = None, recipe: str | None = None, **options: Any) -> int:
    """Build TensorRT engines, converting the model first if it is a stock export.

    Args:
        model: A stock or converted ONNX model.
        output: The engine, or a folder for it. By default NAME.engine in the current folder.
        recipe: A TOML file, or jetson-orin, t4, l4, a100, h100 or rtx. Flags override it.
    """
    from trtyolo.workflows.build import build_each

    status = 0
    with progress_bars() as progress:
        for built in build_each(model, output, recipe=recipe, progress=progress, **options):
            if built.written:
                say(f"Wrote {built.path} and {manifest_path(built.path).name}: {summary(built.manifest.model)}.")
                say_quantization(built.manifest.model)
                say(f"Built by {builder(built.manifest)}.")
            for check in built.probe, built.parity:
                if check is not None:
                    say(str(check))
            if not built.written:
                say(f"{built.path} was not written.")
                status = 1
    return status
