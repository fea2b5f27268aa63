"""The `trtyolo` command. Exit status: 0 done, 1 parity failed, 2 bad input or a missing requirement."""

import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from trtyolo.cli import bench, convert, deepstream, demo, doctor, inspect, predict, triton, verify
from trtyolo.cli.console import complain, show_warnings
from trtyolo.errors import TrtyoloError

app = App(
    name="trtyolo",
    help="YOLO on NVIDIA GPUs: a stock ONNX export to a plugin-free TensorRT engine to boxes.",
    version=lambda: version("trtyolo"),
    default_parameter=Parameter(negative=()),
    help_format="plaintext",
    result_action="return_value",
)
_COMMANDS: list[Callable[..., int | None]] = [
    demo.demo,
    doctor.doctor,
    inspect.inspect,
    convert.convert,
    convert.build,
    predict.predict,
    verify.verify,
    bench.bench,
    triton.triton,
    deepstream.deepstream,
]
for _order, _command in enumerate(_COMMANDS):
    app.command(_command, sort_key=_order)


def run(arguments: Sequence[str]) -> int:
    try:
        return int(app(arguments, exit_on_error=False, print_error=False) or 0)
    except TrtyoloError as error:
        complain(str(error))
    except CycloptsError as error:
        complain(f"{error} See: {' '.join(['trtyolo', *(error.command_chain or ())])} --help")
    return 2


def main() -> NoReturn:
    show_warnings()
    sys.exit(run(sys.argv[1:]))
