"""Telling a URL, and showing one without its secrets. Any login or value may be one, so all are starred out."""

import os
import re

# A URL that has been taken for a path has lost one of its slashes.
_SCHEME = r"[a-z][a-z0-9+.-]+:[/\\]"
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# People paste passwords with @, / or spaces in them, so a login runs to the last @.
_SECRETS = re.compile(r":[/\\]+(.*)@", re.DOTALL), re.compile(r"=([^&]+)")
_IN_TEXT = re.compile(rf"(?<![a-z0-9+.-]){_SCHEME}(?:(?:(?!:/).)*@)?\S*?(?=[.,:;'\")]*(?:\s|$))", re.IGNORECASE)


def is_url(source: object) -> bool:
    return isinstance(source, str) and _URL.match(source) is not None


def is_mangled_url(path: str | os.PathLike[str]) -> bool:
    return re.match(_SCHEME, os.fspath(path), re.IGNORECASE) is not None and not os.path.lexists(os.path.dirname(path))


def starred(url: str) -> str:
    hidden = {at for pattern in _SECRETS for match in pattern.finditer(url) for at in range(*match.span(1))}
    return "".join(letter if at not in hidden else "***" * (at - 1 not in hidden) for at, letter in enumerate(url))


def without_secrets(text: str) -> str:
    return _IN_TEXT.sub(lambda match: starred(match[0]), text)
