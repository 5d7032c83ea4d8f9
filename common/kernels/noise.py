"""The randomness of sampling, as a function of seed, position and token alone.

The sampled token is the one with the highest `logit / temperature + Gumbel noise`, which follows
the softmax exactly. It needs no state, so any worker samples the same; and unlike inverting a
running sum, small rounding differences in the logits rarely change the winner.
"""

import numpy as np
from numpy.typing import NDArray

MIX_A, MIX_B = 0x85EBCA6B, 0xC2B2AE35
"""The multipliers of MurmurHash3's 32-bit finalizer."""


def noise_keys(seeds: list[int], positions: list[int]) -> NDArray[np.uint32]:
    """Two words for each sampled row, [rows, 2]."""
    seed, position = np.array(seeds, np.uint64), np.array(positions, np.uint64)
    return _splitmix(_splitmix(seed) + position).view(np.uint32).reshape(-1, 2)


def gumbel(key: NDArray[np.uint32], vocab_size: int) -> NDArray[np.float32]:
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ key[0]) + key[1])
    uniform = (bits + 0.5) / 2**32
    return np.asarray(-np.log(-np.log1p(-uniform)), np.float32)


def _splitmix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ (x >> np.uint32(16))) * np.uint32(MIX_A)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(MIX_B)
    return x ^ (x >> np.uint32(16))
