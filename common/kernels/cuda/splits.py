"""Adds up the parts of a Gluon kernel's tile whose inputs several programs have shared."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def add_splits(
    places: gl.tensor, splits: gl.tensor, present: gl.tensor, SIZE: gl.constexpr
) -> gl.tensor:
    """The first split's sums are at `places`, and each next one's SIZE further on.

    The order is always the same, so that the result does not depend on who came last.
    """
    OTHER: gl.constexpr = None if present is None else 0.0
    sums = gl.load(places, present, OTHER, cache_modifier=".cg")
    sums += gl.load(places + SIZE, present, OTHER, cache_modifier=".cg")
    for split in range(2, splits):
        sums += gl.load(places + split * SIZE, present, OTHER, cache_modifier=".cg")
    return sums
