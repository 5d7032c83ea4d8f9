"""Regexes for the ways in which JSON spells characters."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import groupby, takewhile

from router.text.grammar.schema.digits import Ranges, fixed_width
from router.text.grammar.schema.rules import either

EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
"""Half of a surrogate pair is no character, and no text in UTF-8 can hold it."""

_SHORT_ESCAPES = {
    '"': '"',
    "\\": r"\\",
    "/": r"\x2f",
    **dict(zip("\b\f\n\r\t", "bfnrt", strict=True)),
}
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
_ESCAPABLE: Ranges = (
    *[(0, 0x1F), (0x21, 0x2C), (0x2F, 0x2F), (0x3A, 0x40)],
    *[(0x5B, 0x5E), (0x60, 0x60), (0x7B, 0x10FFFF)],
)
"""All but ASCII letters, digits, the space and `_-.`, which no program escapes."""
_PLANE_1 = 0x10000


@cache
def spellings(characters: Ranges, escapes_letters: bool = False) -> str:
    """One of the characters.

    By default a letter has no escape. Where few characters are allowed, a model that wants none of
    them would often take the backslash, and then lose its way in the text that it has written.
    """
    options = []
    if plain := _within(characters, _UNESCAPED):
        options.append(_character_class(plain))
    if short := [e for c, e in _SHORT_ESCAPES.items() if _within(characters, ((ord(c), ord(c)),))]:
        options.append(rf"\\[{''.join(short)}]")
    escaped = characters if escapes_letters else _within(characters, _ESCAPABLE)
    if basic := _within(escaped, ((0, _PLANE_1 - 1),)):
        options.append(_escape(basic))
    options += _surrogate_pairs(_within(escaped, ((_PLANE_1, 0x10FFFF),)))
    return either(options or [r"[^\x00-\x{10ffff}]"])


def one_of(texts: Iterable[str]) -> str:
    """The inside of a string that is one of the texts. They share their beginnings in the regex,
    or the lexer would try thousands at each character."""
    texts = sorted(set(texts))
    pairs = zip(texts[0], texts[-1], strict=False)
    shared = [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    pattern = "".join(spellings(((ord(c), ord(c)),)) for c in shared)
    if len(texts) == 1:
        return pattern
    rests = (text[len(shared) :] for text in texts)
    return pattern + either(one_of(group) for _, group in groupby(rests, lambda rest: rest[:1]))


def _within(ranges: Ranges, limits: Ranges) -> Ranges:
    overlaps = ((max(a, low), min(b, high)) for a, b in ranges for low, high in limits)
    return tuple((low, high) for low, high in overlaps if low <= high)


def _character_class(ranges: Ranges) -> str:
    def name(code: int) -> str:
        return chr(code) if re.fullmatch(r"\w", chr(code), re.ASCII) else rf"\x{{{code:x}}}"

    items = [name(low) if low == high else f"{name(low)}-{name(high)}" for low, high in ranges]
    return items[0] if ranges[0][0] == ranges[-1][1] else f"[{''.join(items)}]"


def _escape(units: Ranges) -> str:
    return r"\\u" + fixed_width(units, 4, 16)


def _surrogate_pairs(ranges: Ranges) -> list[str]:
    seconds: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for block in range(low >> 10, (high >> 10) + 1):
            start = block << 10
            span = 0xDC00 + max(low - start, 0), 0xDC00 + min(high - start, 0x3FF)
            seconds.setdefault(0xD800 + block - (_PLANE_1 >> 10), []).append(span)
    firsts: dict[Ranges, list[tuple[int, int]]] = {}
    for first, spans in seconds.items():
        same = firsts.setdefault(tuple(spans), [])
        start = same.pop()[0] if same and same[-1][1] == first - 1 else first
        same.append((start, first))
    return [_escape(tuple(same)) + _escape(spans) for spans, same in firsts.items()]
