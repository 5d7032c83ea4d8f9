"""The kernel interface in plain torch."""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.engine.step import BAD_TOKEN, Step
from common.kernels.interface import FP8, FP8_MAX, KVCache, Linear, Norm
from common.kernels.noise import gumbel
from common.wire.messages import Sampling

GROUP_TOKENS = 16_384
"""Rows attend together, padded to the longest, up to this many cached tokens at a time."""


class CpuKernels:
    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        return F.linear(rms_norm(x, norm), linear.dense(x.dtype), linear.bias)

    def norm_gated_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        gate, up = self.norm_linear(x, norm, linear).chunk(2, dim=1)
        return F.silu(gate) * up

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        residual += F.linear(x, linear.dense(x.dtype), linear.bias)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.weight


class _Group(NamedTuple):
    """Rows with equally many tokens."""

    queries: Tensor
    """[rows, count]: indices among the step's tokens."""
    pages: Tensor
    """[rows, pages], padded."""
    visible: Tensor
    """[rows, 1, count, cached tokens]"""


class CpuAttention:
    def __init__(self, cache: KVCache, step: Step) -> None:
        self._cache, self._step = cache, step
        self._firsts = [0, *accumulate(step.counts)]
        counts = torch.tensor(step.counts)
        shift = torch.tensor(step.starts) - torch.tensor(self._firsts[:-1])
        self._positions = torch.arange(len(step.tokens)) + shift.repeat_interleave(counts)
        table = torch.tensor(step.page_starts).repeat_interleave(counts)
        self._all_pages = torch.tensor(step.pages)
        self._pages = self._all_pages[table + self._positions // cache.page_size]
        self._offsets = self._positions % cache.page_size
        self._cos, self._sin = cache.rope[self._positions, None].chunk(2, dim=-1)
        self._groups = [self._group(rows) for rows in self._similar_rows()]

    def __call__(self, layer: int, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None) -> Tensor:
        pool = self._cache.pool[:, layer]
        q, k, v = self._cache.split(qkv)
        if qk_norms:
            q, k = rms_norm(q, qk_norms[0]), rms_norm(k, qk_norms[1])
        q, new = self._rotate(q), torch.stack([self._rotate(k), v], dim=1)
        if pool.dtype == FP8:
            new = new.clamp(-FP8_MAX, FP8_MAX).to(FP8)
        pool[self._pages, :, self._offsets] = new
        out = torch.empty_like(q)
        for queries, pages, visible in self._groups:
            # [rows, pages, K/V, token, head, dim] to [K/V, rows, cached tokens, head, dim]
            kv = pool[pages].to(q.dtype).movedim(2, 0).flatten(2, 3)
            # Beyond a row's end lies anything, and a masked NaN would still spread.
            kv[:, ~visible[:, 0, -1]] = 0
            keys, values = kv.transpose(2, 3)
            out[queries] = F.scaled_dot_product_attention(
                q[queries].transpose(1, 2), keys, values, visible, enable_gqa=True
            ).transpose(1, 2)
        return out.flatten(1)

    def _rotate(self, x: Tensor) -> Tensor:
        (low, high), cos, sin = x.chunk(2, dim=-1), self._cos, self._sin
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    def _similar_rows(self) -> list[list[int]]:
        starts, counts = self._step.starts, self._step.counts
        groups: list[list[int]] = []
        for row in sorted(range(len(starts)), key=lambda row: (counts[row], starts[row])):
            group, length = groups[-1] if groups else [], starts[row] + counts[row]
            if group and counts[group[0]] == counts[row] and len(group) * length < GROUP_TOKENS:
                group.append(row)
            else:
                groups.append([row])
        return groups

    def _group(self, rows: list[int]) -> _Group:
        step, page_size = self._step, self._cache.page_size
        firsts = torch.tensor([self._firsts[row] for row in rows])
        queries = firsts[:, None] + torch.arange(step.counts[rows[0]])
        positions = self._positions[queries]
        last_pages = positions[:, -1:] // page_size
        columns = torch.arange(int(last_pages.max()) + 1).minimum(last_pages)
        tables = torch.tensor([step.page_starts[row] for row in rows])
        visible = torch.arange(columns.shape[1] * page_size) <= positions[:, None, :, None]
        return _Group(queries, self._all_pages[tables[:, None] + columns], visible)


def sample(logits: Tensor, samplings: list[Sampling], keys: NDArray[np.uint32]) -> list[int]:
    tokens = logits.argmax(dim=1).tolist()
    valid = logits.amax(dim=1).isfinite().tolist()
    for row, sampling in enumerate(samplings):
        if not valid[row]:
            tokens[row] = BAD_TOKEN
        elif not sampling.greedy:
            scores = _filter(logits[row].float() / sampling.temperature, sampling)
            tokens[row] = int((scores + torch.from_numpy(gumbel(keys[row], len(scores)))).argmax())
    return tokens


def _filter(scores: Tensor, sampling: Sampling) -> Tensor:
    if 0 < sampling.top_k < len(scores):
        scores = scores.where(scores >= scores.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        ordered = scores.sort(descending=True).values
        kept = int((ordered.softmax(0).cumsum(0)[:-1] < sampling.top_p).sum())
        scores = scores.where(scores >= ordered[kept], -torch.inf)
    if sampling.min_p:
        scores = scores.where(scores - scores.max() >= math.log(sampling.min_p), -torch.inf)
    return scores
