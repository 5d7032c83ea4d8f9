"""Regexes for the numerals in a range."""

from functools import cache

from router.text.grammar.schema.rules import either

Ranges = tuple[tuple[int, int], ...]
"""In ascending order. Each includes both of its ends."""

_DIGITS = "0123456789abcdef"


@cache
def fixed_width(ranges: Ranges, width: int, base: int) -> str:
    """Numerals of so many digits, in either case."""
    if not width:
        return ""
    if ranges == ((0, base**width - 1),):
        return f"{_any_of(list(range(base)))}{{{width}}}"
    step = base ** (width - 1)
    rests: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for digit in range(low // step, high // step + 1):
            start = digit * step
            rests.setdefault(digit, []).append((max(low - start, 0), min(high - start, step - 1)))
    return _by_rest({d: fixed_width(tuple(rest), width - 1, base) for d, rest in rests.items()})


def naturals(low: int, high: int | None) -> str:
    """Without leading zeros. `low` is not negative."""
    width = len(str(low))
    if high is not None and high < 10**width:
        return fixed_width(((low, high),), width, 10)
    options = [fixed_width(((low, 10**width - 1),), width, 10)]
    if high is None:
        return either([*options, f"[1-9][0-9]{{{width},}}"])
    widest = len(str(high))
    if widest > width + 1:
        options.append(f"[1-9][0-9]{{{width},{widest - 2}}}")
    return either([*options, fixed_width(((10 ** (widest - 1), high),), widest, 10)])


def fractions(low: str, high: str | None, may_be_empty: bool = False) -> str:
    """The digits after a point, from those of `low` to those of `high`, which end in no zero."""
    if not low and not high:
        return ("[0-9]" if high is None else "0") + ("*" if may_be_empty else "+")
    if high is None and (zeros := len(low) - len(low.lstrip("0"))):
        # The smallest double has more zeros than a regex may have levels.
        larger = f"0{{0,{zeros - 1}}}[1-9][0-9]*"
        return either([larger, f"0{{{zeros}}}{fractions(low[zeros:], None)}"])
    first, last = int(low[:1] or 0), int(high[0]) if high else 9
    rests = {
        digit: fractions(
            low[1:] if digit == first else "", high[1:] if high and digit == last else None, True
        )
        for digit in range(first, last + 1)
    }
    return f"(?:{_by_rest(rests)})?" if may_be_empty and not low else _by_rest(rests)


def _by_rest(rests: dict[int, str]) -> str:
    """Any of the digits, followed by its own regex."""
    digits: dict[str, list[int]] = {}
    for digit, rest in rests.items():
        digits.setdefault(rest, []).append(digit)
    return either(_any_of(same) + rest for rest, same in digits.items())


def _any_of(digits: list[int]) -> str:
    text = "".join(_DIGITS[digit] for digit in digits)
    text += text.lstrip("0123456789").upper()
    return text if len(text) == 1 else f"[{text.replace(_DIGITS[:10], '0-9')}]"
