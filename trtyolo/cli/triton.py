"""`trtyolo triton`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from trtyolo.cli.console import say
from trtyolo.cli.flags import with_flags
from trtyolo.core.extras import command_line
from trtyolo.model.options import DetectorOptions

_LOOPBACK_ONLY = "--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false"
"""Triton otherwise listens on every address, with no authentication."""


@with_flags(DetectorOptions, "fit", "size", "batch", "lighten", "probe")
def triton(
    model: Path, /, *, output: Annotated[Path, Parameter(alias="-o")], name: str | None = None, **options: Any
) -> None:
    """Add a model to a Triton model repository: encoded images in, boxes in their own pixels out.

    Args:
        model: An engine, or a stock or converted ONNX model. A stock one gets the batch 1:4:8 by default.
        output: The repository. Nothing in it is replaced: a model that is already there gains a version.
        name: What clients call the model. By default its file's name.
    """
    from trtyolo.deploy.triton_repository import write_repository

    written = write_repository(model, output, name, **options)
    repository = str(output.absolute())
    command = ["tritonserver", f"--model-repository={repository}", *_LOOPBACK_ONLY]
    say(f"Wrote {written.served}: encoded images in, detections out.")
    if written.native:
        say(f"Wrote {written.native}: the bare plan, for Triton's TensorRT backend.")
    if written.backend == "rtx":
        say("That backend cannot load this plan, which is TensorRT-RTX's. To use it, build with --backend tensorrt.")
        command += ["--model-control-mode=explicit", f"--load-model={written.served.parent.name}"]
    if shlex.quote(repository) != repository:
        say("Triton 2.51 gives this path to a shell unquoted, and hangs if it has a space. Serve it from a plain one.")
    say(f"Serve it, to this machine only, where trtyolo is installed: {command_line(command)}")
