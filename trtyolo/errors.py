"""The one exception that users can cause. Anything else that escapes is a bug."""

from numbers import Integral
from typing import get_args

from trtyolo.urls import without_secrets


class TrtyoloError(Exception):
    """Bad input or a missing requirement. The message names the cause and the cure."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class ParityError(TrtyoloError):
    """An engine did not give the stock model's answers, and so was not written."""


class Disconnected(TrtyoloError):
    """A camera dropped or did not answer. A stream reports this and tries again, and never raises it."""


class UnsettledInputError(TrtyoloError):
    """An export could be fed in more than one way, and an option decides."""


def check_count(name: str, value: object, limit: int | None = None) -> None:
    if not isinstance(value, Integral) or value < 1 or (limit is not None and int(value) > limit):
        span = "of 1 or more" if limit is None else f"from 1 to {limit}"
        raise TrtyoloError(f"{name} is {value!r}. Give a whole number {span}.")


def check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise TrtyoloError(f"{name} is {value!r}. Give one of {', '.join(get_args(choices))}.")
