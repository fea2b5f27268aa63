"""Gives commands the flags that the option records declare."""

import functools
from collections.abc import Callable
from dataclasses import Field, fields
from inspect import Parameter as Argument
from inspect import get_annotations, signature
from typing import Annotated, Any, TypeAlias

from cyclopts import Group, Parameter

from trtyolo.model.options import BuilderOptions, BuildOptions, ExportOptions, GraphOptions, Int8Options, StockOptions
from trtyolo.parity.rules import Limits

Many: TypeAlias = Annotated[list[str] | None, Parameter(consume_multiple=True)]
Output: TypeAlias = Annotated[str | None, Parameter(alias="-o")]
Force: TypeAlias = Annotated[
    bool, Parameter(help="Let an output replace a file that is not an earlier one of its kind.")
]
Command: TypeAlias = Callable[..., int | None]

_GROUPS = {
    record: Group(title, sort_key=order)
    for order, (record, title) in enumerate(
        {
            Limits: "Limits (by default those of each candidate's precision)",
            BuildOptions: "Engines",
            GraphOptions: "Conversion",
            Int8Options: "INT8",
            BuilderOptions: "The builder",
            StockOptions: "Reading the export",
        }.items()
    )
}
_GROUPS |= {ExportOptions: _GROUPS[StockOptions]}


def split(values: list[str] | None) -> list[str] | None:
    """A list given with spaces, with commas, or by repeating the flag."""
    return values and [part.strip() for value in values for part in value.split(",") if part.strip()]


def with_flags(record: Any, *names: str) -> Callable[[Command], Command]:
    """Add a flag for each of a record's fields, or for those named and those that read an export.

    Those that are given arrive in `**options`.
    """
    chosen = [one for one in fields(record) if not names or one.name in names or one in fields(ExportOptions)]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapped(*arguments: Any, **given: Any) -> int | None:
            lists = {one.name: split(given[one.name]) for one in chosen if one.metadata["commas"] and one.name in given}
            return command(*arguments, **given | lists)

        added = [
            Argument(one.name, Argument.KEYWORD_ONLY, default=None, annotation=_flag(record, one)) for one in chosen
        ]
        own = [one for one in signature(command).parameters.values() if one.kind is not Argument.VAR_KEYWORD]
        vars(wrapped)["__signature__"] = signature(command).replace(parameters=[*own, *added])
        wrapped.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
        return wrapped

    return decorate


def _flag(record: Any, option: Field[Any]) -> Any:
    declared_in = next(base for base in record.__mro__ if option.name in get_annotations(base))
    flag = option.metadata["flag"]
    parameter = Parameter(
        help=option.metadata["help"],
        group=_GROUPS[declared_in],
        consume_multiple=flag == list[str],
        negative=f"--no-{option.name}" if option.name in ("probe", "lighten") else (),
    )
    return Annotated[flag | None, parameter]
