"""The kernel interface in plain torch, which runs on any device."""

import math
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.kernels.interface import (
    FP8,
    FP8_MAX,
    FULL,
    Activation,
    Experts,
    Gating,
    KVCache,
    Linear,
    MLAWeights,
    Norm,
    Quantized,
    View,
)
from common.kernels.noise import gumbel
from common.step import BAD_TOKEN, Step
from common.wire.messages import Sampling

GROUP_TOKENS = 16_384
"""Rows attend together, padded to the longest, up to this many cached tokens at a time."""
SCORES_AT_ONCE = 1 << 25
"""Torch may hold all of a call's scores, and a long prompt's would outgrow any memory."""


class CpuKernels:
    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        return self.linear(rms_norm(x, norm), linear)

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        linear: Linear,
        activation: Activation = "silu",
        consumer: Linear | None = None,
    ) -> Tensor:
        return _gate(self.norm_linear(x, norm, linear), activation)

    def linear_add(self, x: Tensor | Quantized, linear: Linear, residual: Tensor) -> None:
        residual += self.linear(x, linear)

    def linear(self, x: Tensor | Quantized, linear: Linear) -> Tensor:
        assert isinstance(x, Tensor), "these kernels never quantize activations"
        return F.linear(linear.in_order(x), linear.dense(x.dtype), linear.bias)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

    def experts_add(self, x: Tensor, gating: Gating, experts: Experts, residual: Tensor) -> None:
        chosen, shares = route(x, gating)
        chosen, total = chosen - experts.first, torch.zeros_like(residual, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            if 0 <= expert < experts.count:
                tokens, choices = torch.where(chosen == expert)
                gate_up, down = experts.layers(expert)
                out = self.linear(_gate(self.linear(x[tokens], gate_up)), down)
                total.index_add_(0, tokens, out * shares[tokens, choices, None])
        residual += total


def route(x: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both [tokens, chosen + shared]."""
    logits = F.linear(x.float(), gating.weight.float())
    scores = logits.softmax(dim=1) if gating.scoring == "softmax" else logits.sigmoid()
    merits = scores if gating.bias is None else scores + gating.bias
    if gating.top_groups < gating.groups:
        grouped = merits.unflatten(1, (gating.groups, -1))
        worth = grouped.topk(1 if gating.bias is None else 2).values.sum(dim=2)
        best = worth.topk(gating.top_groups).indices
        barred = torch.ones_like(worth, dtype=torch.bool).scatter_(1, best, False)
        merits = grouped.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
    chosen = merits.topk(gating.top_k).indices
    shares = scores.gather(1, chosen)
    if gating.renormalize:
        shares = shares / (shares.sum(dim=1, keepdim=True) + 1e-20)
    shared = len(gating.weight) + torch.arange(gating.shared, device=x.device).expand(len(x), -1)
    return torch.cat([chosen, shared], 1), F.pad(shares * gating.scale, (0, gating.shared), value=1)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    normed = F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps)
    return (normed.to(norm.weight.dtype) * norm.weight).to(x.dtype)


def _gate(both: Tensor, activation: Activation = "silu") -> Tensor:
    gate, up = both.chunk(2, dim=1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


class _Group(NamedTuple):
    """Rows with equally many tokens."""

    queries: Tensor
    """[rows, count]: indices among the step's tokens."""
    pages: Tensor
    """[rows, pages], padded."""
    oldest: Tensor
    newest: Tensor
    """[rows, count]: the first and the last token of those pages that each query sees."""
    unseen: tuple[Tensor, ...]
    """The rows and the places of cached tokens that no query sees."""


class CpuAttention:
    def __init__(self, cache: KVCache, step: Step) -> None:
        self._cache, self._step = cache, step
        self._tensor = tensor = partial(torch.tensor, device=cache.pool.device)
        self._range = partial(torch.arange, device=cache.pool.device)
        self._firsts = [0, *accumulate(step.counts)]
        counts = tensor(step.counts)
        shift = tensor(step.starts) - tensor(self._firsts[:-1])
        self.positions = self._range(len(step.tokens)) + shift.repeat_interleave(counts)
        table = tensor(step.page_starts).repeat_interleave(counts)
        self._all_pages = tensor(step.pages)
        self._pages = self._all_pages[table + self.positions // cache.page_size]
        self._offsets = self.positions % cache.page_size
        self._groups: dict[int | None, list[_Group]] = {}
        """By window."""

    def __call__(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None, view: View = FULL
    ) -> Tensor:
        q, k, v = self._cache.split(qkv)
        if qk_norms:
            q, k = rms_norm(q, qk_norms[0]), rms_norm(k, qk_norms[1])
        if (rope := self._cache.rope_of(view)) is not None:
            q, k = self._rotate(q, rope), self._rotate(k, rope)
        return self._attend(layer, q, torch.stack([k, v], dim=1), view).flatten(1)

    def latent(self, layer: int, queries: Tensor, compressed: Tensor, latent: MLAWeights) -> Tensor:
        (heads, unrotated, rank), rope = latent.keys.shape, self._cache.rope
        q, k = queries.unflatten(1, (heads, -1)), compressed[:, None]
        # With queries taken into the latent's space, it serves every head as key and as value.
        absorbed = torch.einsum("thd,hdr->thr", q[..., :unrotated], latent.keys)
        q = torch.cat([absorbed, self._rotate(q[..., unrotated:], rope)], dim=2)
        k = torch.cat([rms_norm(k[..., :rank], latent.norm), self._rotate(k[..., rank:], rope)], 2)
        mixed = self._attend(layer, q, k[:, None], View(scale=latent.scale))
        return torch.einsum("thr,hdr->thd", mixed[..., :rank], latent.values).flatten(1)

    def _attend(self, layer: int, q: Tensor, new: Tensor, view: View) -> Tensor:
        """`new` is [tokens, K/V, head, dim], and is cached first."""
        pool, out = self._cache.pool[:, layer], torch.empty_like(q)
        if pool.dtype == FP8:
            new = new.clamp(-FP8_MAX, FP8_MAX).to(FP8)
        pool[self._pages, :, self._offsets] = new
        if view.window not in self._groups:
            groups = [self._group(rows, view.window) for rows in self._similar_rows()]
            self._groups[view.window] = groups
        for queries, pages, oldest, newest, unseen in self._groups[view.window]:
            # [rows, pages, K/V, token, head, dim] to [K/V, rows, cached tokens, head, dim]
            kv = pool[pages].to(q.dtype).movedim(2, 0).flatten(2, 3)
            # Beyond a row's end lies anything, and a masked NaN would still spread.
            kv[:, unseen[0], unseen[1]] = 0
            held = self._range(kv.shape[2])
            size = max(1, SCORES_AT_ONCE // (len(pages) * q.shape[1] * len(held)))
            for at in range(0, queries.shape[1], size):
                some = slice(at, at + size)
                visible = (oldest[:, some, None] <= held) & (held <= newest[:, some, None])
                out[queries[:, some]] = _mix(q[queries[:, some]], kv, visible, view.scale)
        return out

    def _rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        (low, high), (cos, sin) = x.chunk(2, dim=-1), rope[self.positions, None].chunk(2, dim=-1)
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

    def _group(self, rows: list[int], window: int | None) -> _Group:
        step, page_size = self._step, self._cache.page_size
        firsts = self._tensor([self._firsts[row] for row in rows])
        queries = firsts[:, None] + self._range(step.counts[rows[0]])
        newest = self.positions[queries]
        oldest = (newest - window + 1).clamp(min=0) if window else torch.zeros_like(newest)
        first_pages, last_pages = oldest[:, :1] // page_size, newest[:, -1:] // page_size
        count = int((last_pages - first_pages).max()) + 1
        columns = (first_pages + self._range(count)).minimum(last_pages)
        tables = self._tensor([step.page_starts[row] for row in rows])
        pages, skipped = self._all_pages[tables[:, None] + columns], first_pages * page_size
        oldest, newest, held = oldest - skipped, newest - skipped, self._range(count * page_size)
        unseen = torch.where((held < oldest[:, :1]) | (held > newest[:, -1:]))
        return _Group(queries, pages, oldest, newest, unseen)


def _mix(q: Tensor, kv: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """`q` is [rows, count, head, dim], and `visible` [rows, count, cached tokens].

    Heads that share a KV head go as more queries of it, or torch might copy it for each.
    """
    kv, count = kv.transpose(2, 3), q.shape[1]
    q = q.unflatten(2, (kv.shape[2], -1)).permute(0, 2, 3, 1, 4)
    mask = visible[:, None].repeat(1, 1, q.shape[2], 1)
    mixed = F.scaled_dot_product_attention(q.flatten(2, 3), kv[0], kv[-1], mask, scale=scale)
    return mixed.unflatten(2, (-1, count)).permute(0, 3, 1, 2, 4).flatten(2, 3)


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
