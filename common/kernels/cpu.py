"""The kernel interface in plain torch, which runs on any device."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.kernels.delta_rule import advance_states
from common.kernels.interface import (
    FP8,
    FP8_MAX,
    FULL,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    DeltaWeights,
    Experts,
    Gating,
    IndexerWeights,
    KVCache,
    Linear,
    LowRank,
    MLAWeights,
    Norm,
    Quantized,
    Routing,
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

    def add_low_rank(self, change: LowRank, out: Tensor, activation: Activation | None) -> Tensor:
        shrunk, b, slots = change
        foreign = slots[:, None] != torch.arange(b.shape[1], device=b.device)
        own = shrunk.masked_fill(foreign[:, None, :, None], 0)
        out += torch.einsum("tbsr,bsro->tbo", own, b).flatten(1)
        return _gate(out, activation) if activation else out

    def as_input(self, x: Tensor, linear: Linear) -> Tensor:
        return x

    def route(self, x: Tensor, gating: Gating) -> Routing:
        chosen, shares = route(x, gating)
        return Routing(chosen.int(), shares, gating.routed + gating.shared)

    def norm_route(
        self, x: Tensor, norm: Norm, gating: Gating, consumer: Experts
    ) -> tuple[Tensor, Routing]:
        normed = rms_norm(x, norm)
        return normed, self.route(normed, gating)

    def experts_add(
        self, x: Tensor | Quantized, routing: Routing, experts: Experts, residual: Tensor
    ) -> None:
        assert isinstance(x, Tensor), "these kernels never quantize activations"
        chosen, shares = routing.experts - experts.first, routing.shares
        total = torch.zeros_like(residual, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            if 0 <= expert < experts.count:
                tokens, choices = torch.where(chosen == expert)
                gate_up, down = experts.layers(expert)
                inputs, share = x[tokens], shares[tokens, choices, None]
                if experts.weighs_input:
                    inputs, share = (inputs * share).to(x.dtype), torch.ones_like(share)
                out = self.linear(_gate(self.linear(inputs, gate_up), experts.activation), down)
                total.index_add_(0, tokens, out * share)
        residual += total


def route(x: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both [tokens, chosen + shared]."""
    logits = F.linear(x.float(), gating.weight.float())
    logits, shared_logits = logits[:, : gating.routed], logits[:, gating.routed :]
    if gating.logit_bias is not None:
        logits = logits + gating.logit_bias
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
    if gating.expert_scales is not None:
        shares = shares * gating.expert_scales[chosen]
    shared = gating.routed + torch.arange(gating.shared, device=x.device).expand(len(x), -1)
    gates = shared_logits.sigmoid() if gating.gates_shared else shares.new_ones(shared.shape)
    return torch.cat([chosen, shared], 1), torch.cat([shares * gating.scale, gates], 1)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    normed = F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps)
    return (normed.to(norm.weight.dtype) * norm.weight).to(x.dtype)


def _gate(both: Tensor, activation: Activation) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    if activation == "clamped_swiglu":
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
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
    def __init__(self, cache: KVCache, step: Step, causal: bool = True) -> None:
        """Unless it is `causal`, each token sees to the end of its row."""
        self._cache, self._step, self._causal = cache, step, causal
        self._tensor = tensor = partial(torch.tensor, device=cache.pool.device)
        self._range = partial(torch.arange, device=cache.pool.device)
        self._firsts = [0, *accumulate(step.counts)]
        counts = tensor(step.counts)
        shift = tensor(step.starts) - tensor(self._firsts[:-1])
        self.positions = self._range(len(step.tokens)) + shift.repeat_interleave(counts)
        self._rope_rows = self.positions
        if step.rope_starts:
            moved = tensor(step.rope_starts) - tensor(step.starts)
            self._rope_rows = self.positions + moved.repeat_interleave(counts)
        self._counts, self._offsets = counts, self.positions % cache.page_size
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}
        """By block table: all its pages, and the page of each token."""
        self._groups: dict[tuple[int, int | None, bool], list[_Group]] = {}
        """By block table, window, and whether that is chunked."""
        self._selected: Tensor | None = None
        """[tokens, top_k]: the positions that the last indexer chose, some of them repeated."""

    def __call__(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None, view: View = FULL
    ) -> Tensor:
        table, cache, layer = self._cache.locate(layer)
        q, k, v = cache.split(qkv)
        if qk_norms:
            q, k = rms_norm(q, qk_norms[0]), rms_norm(k, qk_norms[1])
            if view.norms_values:
                v = F.rms_norm(v.float(), v.shape[-1:], eps=qk_norms[1].eps).to(v.dtype)
        if (rope := self._cache.rope_of(view)) is not None:
            q, k = self._rotate(q, rope), self._rotate(k, rope)
        if scaling := view.query_scaling:
            periods = (self.positions[:, None, None] + scaling.offset) // scaling.period
            q = (q * (1 + scaling.strength * periods.log1p())).to(q.dtype)
        pool = cache.pool[:, layer]
        mixed = self._attend(pool, q, torch.stack([k, v], dim=1), view, table).flatten(1)
        return mixed * qkv[:, -mixed.shape[1] :].sigmoid() if view.gated else mixed

    def select(
        self, layer: int, queries: Tensor, keys: Tensor, weights: Tensor, indexer: IndexerWeights
    ) -> None:
        dim, rope = keys.shape[1], self._cache.rope
        q = self._rotate(queries.unflatten(1, (-1, dim)), rope).float()
        normed = F.layer_norm(keys, [dim], indexer.weight, indexer.bias, indexer.eps)
        pool = self._cache.pool[:, self._cache.locate(layer).layer, ..., -dim:]
        self._write(pool, self._rotate(normed[:, None], rope)[:, None])
        self._selected = self.positions.new_empty(len(q), indexer.top_k)
        for tokens, cached, visible in self._batches(pool, q, FULL):
            by_head = torch.einsum("rchd,rpd->rchp", q[tokens], cached[0, :, :, 0]).relu()
            scores = torch.einsum("rch,rchp->rcp", weights[tokens].float(), by_head)
            ranked = scores.where(visible, -torch.inf).argsort(dim=2, descending=True, stable=True)
            places = self._range(indexer.top_k).clamp(max=ranked.shape[2] - 1)
            self._selected[tokens] = ranked[:, :, places]

    def latent(self, layer: int, queries: Tensor, compressed: Tensor, latent: MLAWeights) -> Tensor:
        (heads, unrotated, rank), rope = latent.keys.shape, self._cache.rope
        q, k = queries.unflatten(1, (heads, -1)), compressed[:, None]
        # With queries taken into the latent's space, it serves every head as key and as value.
        absorbed = torch.einsum("thd,hdr->thr", q[..., :unrotated], latent.keys)
        q = torch.cat([absorbed, self._rotate(q[..., unrotated:], rope)], dim=2)
        k = torch.cat([rms_norm(k[..., :rank], latent.norm), self._rotate(k[..., rank:], rope)], 2)
        pool = self._cache.pool[:, self._cache.locate(layer).layer, ..., : k.shape[2]]
        mixed = self._attend(pool, q, k[:, None], View(scale=latent.scale))
        return torch.einsum("thr,hdr->thd", mixed[..., :rank], latent.values).flatten(1)

    def recurrent(self, layer: int, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> Tensor:
        mixed = advance_states(self._cache, layer, self._step, self.positions, qkvz, ba, weights)
        normed = rms_norm(mixed.to(qkvz.dtype), weights.norm).flatten(1)
        return (normed * F.silu(qkvz[:, -normed.shape[1] :].float())).to(qkvz.dtype)

    def _attend(self, pool: Tensor, q: Tensor, new: Tensor, view: View, table: int = 0) -> Tensor:
        """`pool` is one layer's. `new` is [tokens, K/V, head, dim], and is cached first."""
        self._write(pool, new, table)
        out = torch.empty_like(q)
        for tokens, kv, visible in self._batches(pool, q, view, table):
            if self._selected is not None:
                visible &= torch.zeros_like(visible).scatter_(2, self._selected[tokens], True)
            out[tokens] = _mix(q[tokens], kv, visible, view)
        return out

    def _write(self, pool: Tensor, new: Tensor, table: int = 0) -> None:
        if pool.dtype == FP8:
            new = new.clamp(-FP8_MAX, FP8_MAX).to(FP8)
        pool[self._table(table)[1], :, self._offsets] = new

    def _table(self, table: int) -> tuple[Tensor, Tensor]:
        if table not in self._tables:
            pages, starts = map(self._tensor, self._step.table(table))
            blocks = self.positions // self._cache.page_size
            self._tables[table] = pages, pages[starts.repeat_interleave(self._counts) + blocks]
        return self._tables[table]

    def _batches(
        self, pool: Tensor, q: Tensor, view: View, table: int = 0
    ) -> Iterator[tuple[Tensor, ...]]:
        """Some tokens as [rows, count], what their rows have cached, and which of it each sees."""
        if (key := (table, view.window, view.chunked)) not in self._groups:
            self._groups[key] = [self._group(rows, view, table) for rows in self._similar_rows()]
        for queries, pages, oldest, newest, unseen in self._groups[key]:
            # [rows, pages, K/V, token, head, dim] to [K/V, rows, cached tokens, head, dim]
            kv = pool[pages].to(q.dtype).movedim(2, 0).flatten(2, 3)
            # Beyond a row's end lies anything, and a masked NaN would still spread.
            kv[:, unseen[0], unseen[1]] = 0
            held = self._range(kv.shape[2])
            size = max(1, SCORES_AT_ONCE // (len(pages) * q.shape[1] * len(held)))
            for at in range(0, queries.shape[1], size):
                some = slice(at, at + size)
                visible = (oldest[:, some, None] <= held) & (held <= newest[:, some, None])
                yield queries[:, some], kv, visible

    def _rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        cos, sin = rope[self._rope_rows, None].chunk(2, dim=-1)
        low, high, rest = x.tensor_split([cos.shape[-1], rope.shape[1]], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)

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

    def _group(self, rows: list[int], view: View, table: int) -> _Group:
        step, page_size = self._step, self._cache.page_size
        firsts = self._tensor([self._firsts[row] for row in rows])
        queries = firsts[:, None] + self._range(step.counts[rows[0]])
        newest = self.positions[queries]
        oldest = torch.zeros_like(newest)
        if window := view.window:
            oldest = (newest - (newest % window if view.chunked else window - 1)).clamp(min=0)
        if not self._causal:
            newest = newest[:, -1:].expand_as(newest)
        first_pages, last_pages = oldest[:, :1] // page_size, newest[:, -1:] // page_size
        count = int((last_pages - first_pages).max()) + 1
        columns = (first_pages + self._range(count)).minimum(last_pages)
        starts = self._tensor([step.table(table)[1][row] for row in rows])
        pages, skipped = self._table(table)[0][starts[:, None] + columns], first_pages * page_size
        oldest, newest, held = oldest - skipped, newest - skipped, self._range(count * page_size)
        unseen = torch.where((held < oldest[:, :1]) | (held > newest[:, -1:]))
        return _Group(queries, pages, oldest, newest, unseen)


def _mix(q: Tensor, kv: Tensor, visible: Tensor, view: View) -> Tensor:
    """`q` is [rows, count, head, dim], and `visible` [rows, count, cached tokens].

    Heads that share a KV head go as more queries of it, or torch might copy it for each.
    """
    kv, count = kv.transpose(2, 3), q.shape[1]
    q = q.unflatten(2, (kv.shape[2], -1)).permute(0, 2, 3, 1, 4)
    mask = visible[:, None].repeat(1, 1, q.shape[2], 1)
    if view.sinks is not None:  # One more key and value of zeros, whose score the mask gives.
        kv, sinks = F.pad(kv, (0, 0, 0, 1)), view.sinks.view(kv.shape[2], -1, 1)
        sinks = sinks.repeat_interleave(count, 1).expand(len(q), -1, -1, -1)
        mask = torch.cat([mask.log().expand(-1, sinks.shape[1], -1, -1), sinks], 3).to(q.dtype)
    mixed = F.scaled_dot_product_attention(q.flatten(2, 3), kv[0], kv[-1], mask, scale=view.scale)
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
