"""What a step costs on one device, how that scales to other models, and the file that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import hypot
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from baton.tools.costs.ranks import ONE_GPU, RankLoad
from baton.tools.costs.shape import Shape, Size, Window
from common.distributed.layout import Layout
from common.graph_sizes import GRAPH_TOKENS
from common.mla_forms import ABSORBED_TOKENS, MLAForms

FORMAT = 2
"""The newest. It adds optional keys to format 1, and scales its terms otherwise."""
MAX_FILE_CHARACTERS = 1 << 20
GRAPH_ATTENTION = 1.4
"""Prompts' attention takes so many times as long in a step that is one CUDA graph, unless it is
MLA. It is from timing the paged kernel alone."""
EXPERT_TILE = 128
"""The tokens that an expert multiplies at a time, in a step of many."""

Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


@dataclass(frozen=True)
class Observation:
    """One kind of step and how long it takes. The fields may be means over similar steps."""

    seconds: float
    decodes: float = 0
    """The sequences that generate a token in it."""
    decode_context: float = 0
    """The tokens before those sequences' new ones, summed over them."""
    prompt_tokens: float = 0
    prompt_context: float = 0
    """The tokens before each prompt token, summed over them."""


class StepCost(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The constants of the formula in docs/planner.md. The names are keys of the costs file."""

    fixed: Seconds
    weights: Seconds
    """To read the weights once."""
    per_token: Seconds
    """To multiply one token by the weights, which overlaps with reading them."""
    per_decode: Seconds
    per_decode_context: Seconds
    per_prompt_context: Seconds
    experts: Seconds = 0.0
    """To read every routed expert once."""
    expert_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    window: Window | None = None
    per_routed_token: Seconds = 0.0
    """To multiply one token by its routed experts. In format 1 that is part of `per_token`."""
    batched: Seconds = 0.0
    """What a step of several tokens loses against the kernels for a single one."""
    prompt_window: Window | None = None
    """This and the rest follow from the shape, and `RankLoad` describes them."""
    state_tokens: Amount = 0.0
    latent_forms: MLAForms | None = None
    skipped_share: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    graph_tokens: Size = GRAPH_TOKENS

    def seconds(
        self, decodes: float, decode_context: float, prompt_tokens: float, prompt_context: float
    ) -> float:
        """The contexts are sums of `decode_context` and of `prompt_context`."""
        own = self.own_seconds(decodes, decode_context, prompt_tokens, prompt_context)
        return own + self.experts_seconds(decodes + prompt_tokens)

    def own_seconds(
        self, decodes: float, decode_context: float, prompt_tokens: float, prompt_context: float
    ) -> float:
        """Without the routed experts, which data-parallel groups share."""
        # The longer of reading and multiplying decides, with a rounded corner between the two.
        return (
            self.fixed
            + self.batched * (decodes + prompt_tokens > 1)
            + hypot(self.weights, self.per_token * (decodes + prompt_tokens))
            + self.per_decode * decodes
            + self.per_decode_context * decode_context
            + self.per_prompt_context * prompt_context
        )

    def experts_seconds(self, tokens: float) -> float:
        multiplying = self.per_routed_token * self.padded(tokens)
        return hypot(self.experts * self.touched(tokens), multiplying)

    def padded(self, tokens: float) -> float:
        """With the empty half of each expert's last tile. Few tokens take smaller tiles."""
        return tokens + min(tokens, EXPERT_TILE / 2 / (self.expert_share or 1))

    def touched(self, tokens: float) -> float:
        """The share of the experts that some token chooses, if all are equally popular."""
        return float(1 - (1 - self.expert_share) ** tokens)

    def decode_context(self, starts: Sequence[float]) -> float:
        """The tokens that rows at these positions read, averaged over the layers."""
        if self.window:
            return sum(_attended(self.window, start, 1) for start in starts)
        return sum(starts) + len(starts) * (1 + self.state_tokens)

    def prompt_context(self, start: float, tokens: float) -> float:
        """The pairs of tokens that a chunk at position `start` pays for, averaged likewise."""
        return self.chunks_context([start], [tokens])

    def chunks_context(
        self, starts: Sequence[float], counts: Sequence[float], whole: float = 0
    ) -> float:
        """That of a step's chunks. `whole` is its tokens, if it could be one CUDA graph."""
        pairs = sum(map(partial(_attended, self.prompt_window or self.window), starts, counts))
        if not (forms := self.latent_forms):
            return pairs
        expansion = forms.choose(starts, counts)
        expands = not whole or (whole > ABSORBED_TOKENS and expansion.worth_pieces)
        return (pairs * forms.absorbed - expands * expansion.saved / forms.heads) / forms.expanded

    def contexts(self, seen: Observation) -> tuple[float, float]:
        """Those of a step of equally long, uncached sequences."""
        length = seen.decode_context / (seen.decodes or 1)
        prompt = max(1, 2 * seen.prompt_context / (seen.prompt_tokens or 1) - 1)
        prompts = max(1, round(seen.prompt_tokens / prompt))
        whole = seen.prompt_tokens * (seen.prompt_tokens <= GRAPH_TOKENS)
        pairs = self.chunks_context([0] * prompts, [prompt] * prompts, whole) / prompts
        return (
            seen.decodes * self.decode_context([length - 1]),
            seen.prompt_tokens * pairs / prompt,
        )

    def predict(self, seen: Observation) -> float:
        decode_context, prompt_context = self.contexts(seen)
        tokens = seen.prompt_tokens
        tokens *= 1 - self.skipped_share * (tokens > self.graph_tokens)
        return self.seconds(seen.decodes, decode_context, tokens, prompt_context)

    def shaped_for(self, load: RankLoad) -> "StepCost":
        """With the fields that follow from the shape."""
        window, prompt_window = load.windows
        return replace(
            self,
            expert_share=load.shape.expert_share,
            window=window,
            prompt_window=prompt_window,
            state_tokens=load.state_tokens,
            latent_forms=load.latent_forms,
            skipped_share=load.skipped_share,
            graph_tokens=load.graph_tokens,
        )


def _attended(window: Window | None, start: float, tokens: float) -> float:
    def triangle(end: float) -> float:
        return max(0, end) * (end + 1) / 2

    end = start + tokens
    whole = triangle(end) - triangle(start)
    if not window:
        return whole
    return whole - window.share * (triangle(end - window.tokens) - triangle(start - window.tokens))


class Costs(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    format: int = FORMAT
    device: str
    source: str
    """Where the observations came from."""
    shape: Shape
    """The model that was measured."""
    kv_tokens: Size
    """That model's KV pool, with the device to itself."""
    step: StepCost
    """Of one rank, without the collectives."""
    worst_error: float
    """The largest relative difference between an observation and the fit."""
    tp_size: Size | None = None
    """Of the worker that was measured, if it had several ranks."""

    @property
    def load(self) -> RankLoad:
        return RankLoad(self.shape, Layout(self.tp_size or 1))

    @property
    def memory(self) -> float:
        """The bytes of a device that are for `RankLoad.bytes_taken` and the KV pool."""
        return self.load.bytes_taken() + self.kv_tokens * self.load.kv_token_bytes

    def step_for(self, shape: Shape, ranks: Layout = ONE_GPU) -> StepCost:
        """The costs of a rank of another model: each term is scaled by the size it depends on."""
        if bool(shape.latent) != bool(self.shape.latent):
            raise ValueError(
                "latent attention runs other kernels than ordinary attention, so the step costs of "
                "one say nothing of the other: measure with `baton bench fit`, or leave --costs out"
            )
        step, old, new = self.step, self.load, RankLoad(shape, ranks)
        reading = new.bytes_read / old.bytes_read
        if old.expert_bytes:
            per_expert_byte = step.experts / old.expert_bytes
        else:
            per_expert_byte = (step.fixed + step.weights) / old.bytes_read
        per_weight = (step.per_token + step.per_routed_token) / old.layer_weights
        if self.format == 1:
            fixed = RankLoad(shape).bytes_read / old.bytes_read
            per_decode = new.layer_weights / old.layer_weights
        else:
            # Kernels take as long to start whatever their size, and each rank has the whole head.
            fixed = shape.layers / self.shape.layers
            per_decode = shape.vocab_size / self.shape.vocab_size
            per_weight *= shape.weight_bytes / self.shape.weight_bytes
        routed = new.routed_weights if self.format > 1 or ranks.dp_attention else 0
        scaled = StepCost(
            step.fixed * fixed,
            step.weights * reading,
            per_weight * (new.layer_weights - routed),
            step.per_decode * per_decode,
            step.per_decode_context * new.context_bytes / old.context_bytes,
            step.per_prompt_context * new.attention_width / old.attention_width,
            per_expert_byte * new.expert_bytes,
            per_routed_token=per_weight * routed,
            batched=step.batched * fixed,
        ).shaped_for(new)
        if self.format == 1:  # Its workers had only the absorbed form, and that is what was fitted.
            scaled = replace(scaled, latent_forms=None)
        # Costs that were fitted without it have the skipped work in their `per_token`.
        return scaled if step.skipped_share else replace(scaled, skipped_share=0.0)

    def kv_tokens_for(self, shape: Shape, ranks: Layout = ONE_GPU, *limits: int) -> int:
        """The pool that the same memory leaves another model; 0 if its weights do not fit.

        `limits` are those of `RankLoad.bytes_taken`.
        """
        load = RankLoad(shape, ranks)
        return max(0, int(round(self.memory - load.bytes_taken(*limits)) / load.kv_token_bytes))


def save(costs: Costs, path: Path) -> None:
    content = msgspec.to_builtins(costs)
    # Without the keys that format 1 lacks, a file of that format stays one.
    for part, key in (
        (content, "tp_size"),
        (content["shape"], "state"),
        (content["shape"], "sparse"),
    ):
        if part[key] is None:
            del part[key]
    path.write_bytes(msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n")


class _Versioned(msgspec.Struct):
    format: int


def load(path: Path) -> Costs:
    remedy = "`baton bench fit` writes one"
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            content = file.read(MAX_FILE_CHARACTERS)
    except OSError as error:
        raise ValueError(f"cannot read the step costs in {path}: {error.strerror}") from None
    try:
        if not 1 <= (found := msgspec.json.decode(content, type=_Versioned).format) <= FORMAT:
            raise ValueError(f"its format is {found}, and this release reads 1 to {FORMAT}")
        costs = msgspec.json.decode(content, type=Costs)
        if not costs.step.seconds(1, 1, 0, 0) or not costs.step.seconds(0, 0, 1, 1):
            raise ValueError("its steps take no time")
    except ValueError as error:
        raise ValueError(f"{path} is not a file of step costs ({error}): {remedy}") from None
    return costs
