"""Samples tokens on the GPU, with the noise of `common.kernels.noise`."""

import flashinfer
import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from common.kernels.cuda.pdl import SUPPORTED, await_previous, start_next
from common.kernels.noise import MIX_A, MIX_B
from common.step import BAD_TOKEN
from common.wire.messages import Sampling

SAMPLE_FIELDS = 6
"""Temperature (0 is greedy), top-p, top-k, the two words of the key, and min-p."""
BLOCK = 4096

_FIELDS, _BAD_TOKEN = tl.constexpr(SAMPLE_FIELDS), tl.constexpr(BAD_TOKEN)
_MIX_A, _MIX_B = tl.constexpr(MIX_A), tl.constexpr(MIX_B)


def describe_samples(
    samplings: list[Sampling], keys: NDArray[np.uint32], vocab_size: int
) -> NDArray[np.int32]:
    samples = np.empty((len(samplings), SAMPLE_FIELDS), np.int32)
    samples.view(np.float32)[:, 0] = [0 if s.greedy else s.temperature for s in samplings]
    samples.view(np.float32)[:, 1] = [s.top_p for s in samplings]
    samples[:, 2] = [s.top_k if 0 < s.top_k < vocab_size else vocab_size for s in samplings]
    samples[:, 3:5] = keys.view(np.int32)
    samples.view(np.float32)[:, 5] = [s.min_p for s in samplings]
    return samples


def sample(logits: Tensor, samplings: list[Sampling], samples: Tensor, out: Tensor) -> None:
    """`samples` is what `describe_samples` made of `samplings`, on the device."""
    if random := [sampling for sampling in samplings if not sampling.greedy]:
        top_k, top_p = any(s.top_k > 0 for s in random), any(s.top_p < 1 for s in random)
        min_p = any(s.min_p for s in random)
        if top_k or top_p or min_p:
            logits = _filter(logits, samples, top_k, top_p, min_p)
    rows, vocab_size = logits.shape
    blocks = triton.cdiv(vocab_size, BLOCK)
    scores = logits.new_empty(rows, blocks, dtype=torch.float32)
    tokens = logits.new_empty(rows, blocks, dtype=torch.int32)
    _best_of_block[(rows, blocks)](
        logits, samples, scores, tokens, vocab_size, BLOCK, launch_pdl=SUPPORTED
    )
    _best_of_row[(rows,)](
        scores, tokens, out, blocks, triton.next_power_of_2(blocks), launch_pdl=SUPPORTED
    )


def _filter(logits: Tensor, samples: Tensor, top_k: bool, top_p: bool, min_p: bool) -> Tensor:
    """Lower what is filtered out to minus infinity. A NaN stays, so that it is noticed."""
    temperatures, shares = samples.view(torch.float32)[:, :2].unbind(1)
    # FlashInfer searches for its thresholds in loops that expect numbers.
    scores = logits.to(torch.float32, copy=True).nan_to_num_(0, 1e30, -1e30)
    scores /= temperatures.where(temperatures > 0, 1)[:, None]
    scores.sub_(scores.amax(1, keepdim=True)).clamp_(min=-1e4)
    if top_k:
        scores = flashinfer.top_k_mask_logits(scores, samples[:, 2].contiguous())
    dropped = scores == -torch.inf
    if top_p:
        kept = flashinfer.top_p_renorm_probs(
            scores.softmax(1), shares.contiguous(), is_deterministic=True
        )
        dropped |= (kept == 0) & (shares < 1)[:, None]
    if min_p:
        dropped |= scores < samples.view(torch.float32)[:, 5:].log()
    return torch.where(dropped, logits - torch.inf, logits)


@triton.jit
def _best_of_block(
    logits: tl.tensor,
    samples: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start_next()
    await_previous()
    row, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = logits + row.to(tl.int64) * VOCABULARY + tokens
    scores = tl.load(places, tokens < VOCABULARY, float("-inf")).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("inf"))
    sample = samples + row * _FIELDS
    temperature = tl.load(sample).to(tl.float32, bitcast=True)
    if temperature > 0:
        low = tl.load(sample + 3).to(tl.uint32, bitcast=True)
        high = tl.load(sample + 4).to(tl.uint32, bitcast=True)
        bits = _mix(_mix(tokens.to(tl.uint32) ^ low) + high)
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # The winners have u near 0, where 1 - u would lose its digits.
        exponential = tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u / 3)), -tl.log(1 - u))
        scores = scores / temperature - tl.log(exponential)
    score, index = tl.max(scores, 0, return_indices=True)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + place, score)
    tl.store(best_tokens + place, tl.program_id(1) * BLOCK + index)


@triton.jit
def _best_of_row(
    scores: tl.tensor, tokens: tl.tensor, out: tl.tensor, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_previous()
    first, blocks = tl.program_id(0) * BLOCKS, tl.arange(0, BLOCK)
    candidates = tl.load(scores + first + blocks, blocks < BLOCKS, float("-inf"))
    score, block = tl.max(candidates, 0, return_indices=True)
    token = tl.where(tl.abs(score) < float("inf"), tl.load(tokens + first + block), _BAD_TOKEN)
    tl.store(out + tl.program_id(0), token)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_A
    x = (x ^ (x >> 13)) * _MIX_B
    return x ^ (x >> 16)
