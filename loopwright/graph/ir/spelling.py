"""How names and numbers are written in the text of a graph, so that they read back exactly."""

from __future__ import annotations

import math
import re
import sys
from typing import Any

import numpy as np

WORD = r"[^\W\d]\w*"
LITERALS: dict[str, Any] = {"True": True, "False": False, "nan": math.nan, "inf": math.inf}
_RESERVED = {*LITERALS, "None"}
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


def name_text(name: str) -> str:
    """Writes a name as it is, or else in single quotes. Double quotes are for strings."""
    return name if re.fullmatch(WORD, name) and name not in _RESERVED else quoted(name, "'")


def quoted(text: str, quote: str) -> str:
    def escaped(c: str) -> str:
        return f"\\{c}" if c in (quote, "\\") else c if c.isprintable() else ascii(c)[1:-1]

    return quote + "".join(map(escaped, text)) + quote


def unquoted(token: str) -> str:
    def character(match: re.Match[str]) -> str:
        if len(code := match[1]) > 1 and int(code[1:], 16) <= sys.maxunicode:
            return chr(int(code[1:], 16))
        return _CONTROLS.get(code, match[0])  # as in Python, an unknown escape stays

    return _ESCAPE.sub(character, token[1:-1])


def number_text(value: Any) -> str:
    """Writes a number briefly, but so that `float` and a cast to its dtype give it back."""
    if isinstance(value, int | np.integer | np.bool_):
        return str(value)
    if math.isnan(value):
        return "-nan" if np.signbit(value) else "nan"
    with np.errstate(all="ignore"):
        is_exact = type(value)(short := float(str(value))) == value
    return repr(short if is_exact else float(value))
