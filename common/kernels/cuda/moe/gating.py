"""Chooses each token's experts, and lists each expert's tokens.

A pair is a token and one of its choices, numbered `token * choices + choice`. Shared experts are
the last choices of every token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.kernels.cuda.pdl import SUPPORTED, await_previous, start_next
from common.kernels.interface import Experts, Gating

COUNT_STRIDE = tl.constexpr(32)
"""Each expert's count has a cache line to itself, since atomics on one line take turns."""
_TAKEN = tl.constexpr(-(2**31) + 1)


class Choices(NamedTuple):
    experts: Tensor
    """[tokens, choices]: the index among this rank's experts, or -1 for another rank's."""
    shares: Tensor
    """float32 [tokens, choices]"""


class ExpertTokens(NamedTuple):
    """The pairs by expert. Their order varies from run to run, and no result depends on it."""

    counts: Tensor
    """[experts * COUNT_STRIDE], which must be zeros before `choose`."""
    pairs: Tensor
    """[experts, tokens]"""


def choose(
    logits: Tensor, gating: Gating, experts: Experts, members: ExpertTokens | None
) -> Choices:
    tokens, size = len(logits), logits.shape[1] // gating.groups
    each = gating.top_k + gating.shared
    choices = Choices(
        logits.new_empty(tokens, each, dtype=torch.int32), logits.new_empty(tokens, each)
    )
    _choose[(tokens,)](
        *(logits, gating.bias, *choices, *(members or (None, None))),
        *(experts.first, experts.count, gating.top_k, each, triton.next_power_of_2(each)),
        *(gating.groups, triton.next_power_of_2(gating.groups), gating.top_groups),
        *(size, triton.next_power_of_2(size), gating.scoring, gating.renormalize, gating.scale),
        num_warps=1,
        launch_pdl=SUPPORTED,
    )
    return choices


@triton.jit
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    FIRST: tl.constexpr,
    OURS: tl.constexpr,
    TOP_K: tl.constexpr,
    EACH: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    start_next()
    token, lanes = tl.program_id(0), tl.arange(0, GROUPS_BLOCK * SIZE_BLOCK)
    experts = lanes // SIZE_BLOCK * SIZE + lanes % SIZE_BLOCK
    real = (lanes // SIZE_BLOCK < GROUPS) & (lanes % SIZE_BLOCK < SIZE)
    biases = tl.load(bias + experts, real, 0.0) if bias is not None else 0.0
    await_previous()

    scores = tl.load(logits + token * (GROUPS * SIZE) + experts, real, float("-inf"))
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merits = tl.where(real, scores + biases, float("-inf"))
    keys = _ordered(merits)
    if TOP_GROUPS < GROUPS:
        by_group = tl.reshape(merits, [GROUPS_BLOCK, SIZE_BLOCK])
        allowed = _best_groups(by_group, GROUPS, TOP_GROUPS, bias is not None)
        keys = tl.where(tl.reshape(allowed, [GROUPS_BLOCK * SIZE_BLOCK]), keys, _TAKEN + 1)
    keys = tl.where(real, keys, _TAKEN)

    slots = tl.arange(0, TOP_K_BLOCK)
    picks, weights = tl.zeros([TOP_K_BLOCK], tl.int32), tl.zeros([TOP_K_BLOCK], tl.float32)
    for slot in tl.static_range(TOP_K):
        best = tl.min(tl.where(real & (keys == tl.max(keys)), experts, GROUPS * SIZE))
        hit = real & (experts == best)
        keys = tl.where(hit, _TAKEN, keys)
        picks = tl.where(slots == slot, best - FIRST, picks)
        weights = tl.where(slots == slot, tl.sum(tl.where(hit, scores, 0.0)), weights)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20

    picks = tl.where(slots < TOP_K, picks, GROUPS * SIZE - FIRST + slots - TOP_K)
    pairs, ours = token * EACH + slots, (slots < EACH) & (picks >= 0) & (picks < OURS)
    tl.store(chosen + pairs, tl.where(ours, picks, -1), slots < EACH)
    tl.store(shares + pairs, tl.where(slots < TOP_K, weights * SCALE, 1.0), slots < EACH)
    if counts is not None:
        places = tl.atomic_add(counts + picks * COUNT_STRIDE, 1, ours, sem="relaxed")
        tl.store(members + picks * tl.num_programs(0) + places, pairs, ours)


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Integers in the floats' order. Even among NaNs one is the largest, so choices are valid."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _TAKEN + 2)


@triton.jit
def _best_groups(
    merits: tl.tensor, GROUPS: tl.constexpr, TOP_K: tl.constexpr, BY_TWO: tl.constexpr
) -> tl.tensor:
    """For each expert of [group, expert], whether its group is among the best."""
    groups, lanes = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    worth, best = tl.max(merits, 1, return_indices=True)
    if BY_TWO:
        worth += tl.max(tl.where(lanes == best[:, None], float("-inf"), merits), 1)
    keys = tl.where(groups < GROUPS, _ordered(worth), _TAKEN)
    mine, other = keys[:, None], keys[None, :]
    ahead = (other > mine) | ((other == mine) & (groups[None, :] < groups[:, None]))
    return tl.broadcast_to((tl.sum(ahead.to(tl.int32), 1) < TOP_K)[:, None], merits.shape)
