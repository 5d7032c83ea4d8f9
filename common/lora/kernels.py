"""Adds adapters to a device's linear layers, with no change to any model.

All slots lie side by side in one matrix, so a layer takes two products whatever adapters the step
has. The second takes only what each token got from its own slot. Only the tokens' slots differ from
step to step, so a CUDA graph can hold it all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.kernels.interface import Activation, Kernels, Linear, LowRank, Norm, Quantized
from common.loader.config import ModelSpec
from common.loader.loader import Loader
from common.lora.peft import fetch_adapter, parse_flags, read_config
from common.lora.slots import AdapterSlots, SlotSizes, key_of
from common.models.model import Model, build_model
from common.settings import WorkerSettings

DEFAULT_RANK = 16


class LoraKernels:
    """In a step without adapters, every call goes to `base` as it is."""

    def __init__(self, base: Kernels) -> None:
        self.base = base
        self.slots: AdapterSlots | None = None
        """None until the model has been built."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        if not self._adapts(linear):
            return self.base.norm_linear(x, norm, linear)
        return self._adapted(self.base.norm(x, norm), linear)

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        linear: Linear,
        activation: Activation = "silu",
        consumer: Linear | None = None,
    ) -> Tensor | Quantized:
        if self._adapts(linear):
            return self._adapted(self.base.norm(x, norm), linear, activation)
        if consumer and self._adapts(consumer):
            consumer = None  # Its adapters need the result unquantized.
        return self.base.norm_gated_linear(x, norm, linear, activation, consumer)

    def linear_add(self, x: Tensor | Quantized, linear: Linear, residual: Tensor) -> None:
        if not self._adapts(linear):
            return self.base.linear_add(x, linear, residual)
        with self._shrinking(x, linear) as change:
            self.base.linear_add(x, linear, residual)
        self.base.add_low_rank(change, residual, None)

    def linear(self, x: Tensor | Quantized, linear: Linear) -> Tensor:
        return self._adapted(x, linear) if self._adapts(linear) else self.base.linear(x, linear)

    def _adapted(
        self, x: Tensor | Quantized, linear: Linear, activation: Activation | None = None
    ) -> Tensor:
        with self._shrinking(x, linear) as change:
            out = self.base.linear(x, linear)
        return self.base.add_low_rank(change, out, activation)

    def _adapts(self, linear: Linear) -> bool:
        return bool(self.slots and self.slots.active and key_of(linear) in self.slots.factors)

    @contextmanager
    def _shrinking(self, x: Tensor | Quantized, linear: Linear) -> Iterator[LowRank]:
        """The first product, which is ready when the block ends. `x` must have all the step's
        tokens, and may have padding after them.

        It is too small to fill a GPU, so in a graph it runs beside the layer's own product.
        Outside graphs, changing streams would cost the host more than it saves the device.
        """
        assert self.slots and isinstance(x, Tensor)
        a, b = self.slots.factors[key_of(linear)]
        shrunk = x.new_empty(len(x), *a.shape[:3])  # On the main stream, which frees it.
        shrink = partial(torch.mm, x, a.flatten(0, 2).T, out=shrunk.flatten(1))
        change = LowRank(shrunk, b, self.slots.by_token[: len(x)])
        if (beside := self.slots.graph_stream) is None:
            shrink()
            yield change
            return
        beside.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(beside):
            shrink()
        yield change
        main.wait_stream(beside)


def slots_of(model: Model) -> AdapterSlots | None:
    return model.kernels.slots if isinstance(model.kernels, LoraKernels) else None


def build_with_slots(
    spec: ModelSpec, load: Loader, kernels: Kernels, sizes: SlotSizes | None
) -> Model:
    """Without `sizes`, it is the plain model."""
    if not sizes:
        return build_model(spec, load, kernels)
    adapting = LoraKernels(kernels)
    model = build_model(spec, load, adapting)
    adapting.slots = AdapterSlots(load.linears, sizes, model.embedding)
    return model


def choose_slots(settings: WorkerSettings, spec: ModelSpec, tokens: int) -> SlotSizes | None:
    if not settings.lora_slots:
        return None
    if not spec.native:
        raise ValueError(
            f"{spec.architecture} runs on transformers' layers, and those take no LoRA adapters: "
            "merge the adapter into the weights"
        )
    configs = [read_config(fetch_adapter(p)) for p in parse_flags(settings.lora or []).values()]
    rank = settings.max_lora_rank or max([DEFAULT_RANK, *(each.highest_rank for each in configs)])
    targets = frozenset(settings.lora_target_modules or ()) - {"all"}
    return SlotSizes(settings.lora_slots, rank, tokens, targets)
