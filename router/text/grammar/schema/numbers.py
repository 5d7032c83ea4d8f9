"""Terminals for JSON's numbers.

Most parsers read a numeral with a point or an exponent as a double, and some read it exactly. It
must be within its bounds for both kinds, and so it is never too large for a double.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from typing import TypeVar

from router.text.grammar.schema.branches import Branch
from router.text.grammar.schema.regexes import either, fractions, naturals
from router.text.grammar.schema.rules import Rules

Number = int | Fraction
_Bound = tuple[Number, bool]
"""A lower bound, and whether it is exclusive."""
_Size = TypeVar("_Size", int, Fraction)

_LARGEST = Fraction(repr(sys.float_info.max))
_SMALL_EXPONENT = r"(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?[eE](?:-[0-9]+|\+?0*[0-9]{1,2})"
_SHORT_MANTISSA = "/[^eE]{1,32}[eE].*/"
"""Or a model could add digits for ever to a numeral that only an exponent brings into range."""
_DIGITS_OF_A_MULTIPLE = 24


@dataclass(frozen=True)
class Numbers:
    """The numbers that a branch allows."""

    lower: tuple[_Bound, ...]
    upper: tuple[_Bound, ...]
    """As lower bounds of the number's negative."""
    step: Fraction | None

    @classmethod
    def of(cls, branch: Branch) -> "Numbers":
        steps = [Fraction(step) for step in branch.all("multipleOf")]
        return cls(
            tuple(_bounds(branch, "minimum", "exclusiveMinimum")),
            tuple((-bound, x) for bound, x in _bounds(branch, "maximum", "exclusiveMaximum")),
            reduce(_common_multiple, steps) if steps else None,
        )

    def terminals(self, rules: Rules, whole: bool) -> list[str]:
        """If `whole`, they have digits alone: typed decoders take no `1.0` for an integer."""
        low = max(map(_least_integer, self.lower), default=None)
        high = min((-_least_integer(bound) for bound in self.upper), default=None)
        least = max(map(_least_decimal, self.lower), default=-_LARGEST)
        most = -max(map(_least_decimal, self.upper), default=-_LARGEST)
        if self.step:
            return self._multiples(rules, self.step, (low, high), None if whole else (least, most))
        found = [f"/{pattern}/" for pattern in _signed(low, high, naturals)]
        if not whole:
            found += [f"/{pattern}/" for pattern in _signed(least, most, _decimals)]
            found += [f"/{p}/ & {_SHORT_MANTISSA}" for p in _signed(least, most, _scientific)]
        return found

    def terminals_of(self, value: Number, rules: Rules, whole: bool) -> list[str]:
        """For one value of an `enum` or `const`."""
        within = all(value > b if exclusive else value >= b for b, exclusive in self.lower)
        within &= all(-value > b if exclusive else -value >= b for b, exclusive in self.upper)
        if not within or (self.step and value % self.step):
            return []
        if isinstance(value, int):
            return [f'"{value}"']
        return Numbers(((value, False),), ((-value, False),), None).terminals(rules, whole)

    def _multiples(
        self,
        rules: Rules,
        step: Fraction,
        integers: tuple[int | None, int | None],
        decimals: tuple[Fraction, Fraction] | None,
    ) -> list[str]:
        (low, high), stride = integers, step.numerator
        low, high = low and low + -low % stride, high and high - high % stride
        width = max(len(str(max(low or 0, -(high or 0), 0))) + 1, _DIGITS_OF_A_MULTIPLE)
        if low is not None and high is not None:
            width = min(width, len(str(max(-low, high) + stride)))
        low, high = low and max(low, -(10**width)), high and min(high, 10**width)
        patterns = _signed(low, high, naturals)
        if decimals:
            least, most = max(decimals[0], -(10**width)), min(decimals[1], 10**width)
            patterns += _signed(least + -least % step, most - most % step, _decimals)
        if not patterns:
            return []
        return [f'/{either(patterns)}/ & ("-"? {_divisible(rules, step, width)})']


def _bounds(branch: Branch, inclusive: str, exclusive: str) -> Iterator[_Bound]:
    for part in branch.parts:
        other = part.get(exclusive, False)  # Draft 4 has a boolean here.
        if inclusive in part:
            yield part[inclusive], other is True
        if not isinstance(other, bool):
            yield other, True


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    numerator = math.lcm(one.numerator, other.numerator)
    return Fraction(numerator, math.gcd(one.denominator, other.denominator))


def _least_integer(bound: _Bound) -> int:
    value, exclusive = bound
    if isinstance(value, Fraction) and (double := Fraction(float(value))) > value:
        # All 300 digits of a large double would make too deep a regex.
        unit = 10 ** max(len(str(math.floor(double))) - 40, 0)
        value = double + -double % unit if unit > 1 else double
    return math.floor(value) + 1 if exclusive else math.ceil(value)


def _least_decimal(bound: _Bound) -> Fraction:
    value, exclusive = bound
    if not -_LARGEST < value < _LARGEST:
        return 2 * _LARGEST if value > 0 else -_LARGEST + exclusive * _LARGEST / 10**15
    double = float(value)
    if exclusive or (isinstance(value, int) and Fraction(double) < value):
        return max(Fraction(value), Fraction(repr(math.nextafter(double, math.inf))))
    return Fraction(value)


def _signed(low: _Size | None, high: _Size | None, sizes: Callable[..., str]) -> list[str]:
    """`sizes` gives the regex for a range that has no negative number. None is no bound."""
    if low is not None and high is not None and low > high:
        return []
    patterns = []
    if high is None or high >= 0:
        patterns.append(sizes(max(low or 0, 0), high))
    if low is None or low < 0:
        patterns.append("-" + sizes(max(-(high or 0), 0), low and -low))
    return patterns


def _decimals(low: Number, high: Number) -> str:
    """Numerals with a point."""
    (first, low_digits), (last, high_digits) = _split(low), _split(high)
    if first == last:
        return rf"{first}\.{fractions(low_digits, high_digits)}"
    options = [rf"{first}\.{fractions(low_digits, None)}"] if low_digits else []
    if (free := first + bool(low_digits)) < last:
        options.append(rf"{naturals(free, last - 1)}\.[0-9]+")
    options.append(rf"{last}\.{fractions('', high_digits)}")
    return either(options)


def _scientific(low: Number, high: Number) -> str:
    """Numerals with an exponent. Unless any size will do, one digit comes before the point."""
    options = [_SMALL_EXPONENT if high == _LARGEST else r"0(?:\.0+)?[eE][+-]?[0-9]+"] * (not low)
    if not high:
        return either(options)
    first, last = _exponent(low) if low else None, _exponent(high)
    least = low / Fraction(10) ** first if first is not None else 1
    most = high / Fraction(10) ** last
    options.append(_mantissas(least if first == last else 1, most) + _exponents(last, last))
    if first is not None and first < last:
        options.append(_mantissas(least, None) + _exponents(first, first))
    if first is None or first + 1 < last:
        above = None if first is None else first + 1
        options.append(_mantissas(1, None) + _exponents(above, last - 1))
    return either(options)


def _mantissas(low: Number, high: Number | None) -> str:
    if high is None:
        first, digits = _split(low)
        options = [rf"{first}\.{fractions(digits, None)}"]
        options += [rf"[{first + 1}-9]\.[0-9]+"] * (first < 9)
    else:
        options = [_decimals(low, high)]
    first, last = math.ceil(low), 9 if high is None else math.floor(high)
    return either(options + [f"[{first}-{last}]"] * (first <= last))


def _exponents(low: int | None, high: int) -> str:
    patterns = _signed(low, high, lambda least, most: "0*" + naturals(least, most))
    return "[eE]" + either(p if p[0] == "-" else rf"\+?{p}" for p in patterns)


def _exponent(size: Number) -> int:
    whole, digits = _split(size)
    return len(str(whole)) - 1 if whole else len(digits.lstrip("0")) - len(digits) - 1


def _split(size: Number) -> tuple[int, str]:
    """The whole part, and the digits after the point."""
    whole, rest = divmod(size, 1)
    places = rest.denominator.bit_length()
    return whole, str(rest * 10**places).zfill(places).rstrip("0")


def _divisible(rules: Rules, step: Fraction, width: int) -> str:
    """A terminal for the multiples that have at most `width` digits before any point."""
    places = len(_split(step)[1])
    modulus = int(step * 10**places)

    @cache
    def digits(count: int, remainder: int) -> str | None:
        """The last `count` digits, fractional ones included, that leave this remainder."""
        if not count:
            return None if remainder else "/0*/" if places else '""'
        options = []
        for digit in range(10):
            rest = (remainder - digit * 10 ** (count - 1)) % modulus
            if rest >= 10 ** (count - 1) or not (after := digits(count - 1, rest)):
                continue
            if count - 1 == places:
                after = f'("." {after if places else "/0+/"})'
            # Zeros at the end of a fraction may be left out.
            may_end = not rest and count - 1 <= places
            options.append(f'"{digit}" ({after})' + "?" * may_end)
        return rules.terminal(options) if options else None

    starts = [digits(places + count, 0) for count in range(1, width + 1)]
    return rules.terminal(filter(None, starts))
