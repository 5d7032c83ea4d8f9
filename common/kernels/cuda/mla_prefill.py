"""Latent attention for prompts, in the expanded form: with each head's own keys and values.

The absorbed form multiplies a query with 1,088 values of each cached token, and this one with 320.
It first has to expand the latents, also those of a cached prefix. That pays for a long chunk, and
`MLAForms` decides how long.
"""

from dataclasses import dataclass
from itertools import accumulate, cycle

import flashinfer
import numpy as np
import torch
from torch import Tensor

from common.kernels.interface import KVCache, MLAWeights
from common.mla_forms import Expansion, MLAForms
from common.step import Step

RANK, ROTATED = 512, 64
PLAIN = 128
"""The size of a value and of a key's unrotated part. FlashInfer has a kernel for no other."""
WORKSPACE_BYTES = 16 << 20


@dataclass(frozen=True)
class ExpandedAttention:
    """For a step's chunks from the row `first` on, so many `heads` at a time."""

    wrapper: flashinfer.BatchPrefillWithRaggedKVCacheWrapper
    slots: Tensor
    """The pages, and the places in them, of all tokens that the chunks see."""
    first: int
    heads: int
    scratch: int

    def __call__(self, pool: Tensor, queries: Tensor, latent: MLAWeights, out: Tensor) -> None:
        """`pool` is the layer's. The queries' last part must be rotated and scaled already."""
        seen, heads = self.slots.shape[1], self.heads
        sizes = [seen * size for size in (RANK + ROTATED, heads * (PLAIN + ROTATED), heads * PLAIN)]
        parts = queries.new_empty(self.scratch)[: sum(sizes)].split(sizes)
        cached = parts[0].view(seen, -1)
        keys, values = (part.view(seen, heads, -1) for part in parts[1:])
        torch.ops.aten.index.Tensor_out(_wide(pool), [*self.slots], out=_wide(cached))
        latents = cached[:, :RANK]
        _wide(keys[:, :, PLAIN:]).copy_(_wide(cached[:, None, RANK:]))
        unrotated, by_head = keys[:, :, :PLAIN].transpose(0, 1), latents.expand(heads, -1, -1)
        for first in range(0, queries.shape[1], heads):
            some = slice(first, first + heads)
            unrotated.baddbmm_(by_head, latent.keys[some].mT, beta=0, alpha=latent.scale)
            torch.mm(latents, latent.values[some].flatten(0, 1).T, out=values.flatten(1))
            self.wrapper.run(queries[:, some], keys, values, out=out[:, some])


def _wide(values: Tensor) -> Tensor:
    """torch's strided copies take about as long for an element of any size."""
    return values.view(torch.int64)


class ExpansionPlanner:
    def __init__(self, cache: KVCache, most_tokens: int, steps_in_flight: int) -> None:
        self._page_size = cache.page_size
        self._dtype, self._device = cache.pool.dtype, cache.pool.device
        self._forms = MLAForms(cache.query_heads, RANK, ROTATED, 2 * PLAIN + ROTATED, most_tokens)
        workspace = cache.pool.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
        # A wrapper's plan waits in its pinned buffer until the GPU gets to that step.
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
        self._wrappers = cycle([wrapper(workspace, backend="fa3") for _ in range(steps_in_flight)])

    def plan(self, step: Step) -> ExpandedAttention | None:
        """None if the step has no chunks, or the absorbed form is better for all of them."""
        first, heads, saved = self.choose(step)
        if not saved:
            return None
        first += step.decodes
        starts, counts = step.starts[first:], step.counts[first:]
        lengths = [start + count for start, count in zip(starts, counts, strict=True)]
        wrapper = next(self._wrappers)
        wrapper.plan(
            *(
                torch.tensor([0, *accumulate(each)], dtype=torch.int32)
                for each in (counts, lengths)
            ),
            *(heads, heads, PLAIN + ROTATED, PLAIN),
            causal=True,
            sm_scale=1.0,
            q_data_type=self._dtype,
        )
        positions = np.concatenate([np.arange(length) for length in lengths])
        tables = np.repeat(step.page_starts[first:], lengths)
        pages = np.array(step.pages)[tables + positions // self._page_size]
        slots = torch.from_numpy(np.stack([pages, positions % self._page_size])).pin_memory()
        slots = slots.to(self._device, non_blocking=True)
        return ExpandedAttention(wrapper, slots, first, heads, self._forms.scratch)

    def choose(self, step: Step) -> Expansion:
        if step.chunks_mix_adapters:
            return Expansion()
        return self._forms.choose(step.starts[step.decodes :], step.counts[step.decodes :])
