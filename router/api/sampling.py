"""From a request's fields and the model's defaults to what the workers draw tokens by."""

import secrets
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from common.wire.messages import Processor, Sampling
from router.api.http.errors import ApiError
from router.api.openai.schema import GenerationRequest, ProcessorCall
from router.core.fleet import ModelLimits

MAX_PROCESSOR_BYTES = 16 << 10

Value = TypeVar("Value")


def make_sampling(request: GenerationRequest, defaults: Sampling, limits: ModelLimits) -> Sampling:
    """All but the seed and the grammar. A worker drops a job that is outside the wire's ranges."""
    stops, biases = request.stop_token_ids or [], request.logit_bias or {}
    check_ids(stops, "stop_token_ids", limits)
    check_ids(biases, "logit_bias", limits)
    alternatives = request.alternatives()
    return Sampling(
        temperature=_given(request.temperature, defaults.temperature),
        top_p=_given(request.top_p, defaults.top_p),
        top_k=max(_given(request.top_k, defaults.top_k), 0),
        min_p=_given(request.min_p, defaults.min_p),
        presence_penalty=request.presence_penalty or 0.0,
        frequency_penalty=request.frequency_penalty or 0.0,
        repetition_penalty=_given(request.repetition_penalty, defaults.repetition_penalty),
        logit_bias=tuple((token, bias) for token, bias in biases.items() if bias),
        min_tokens=request.min_tokens or 0,
        processors=tuple(_processor(call, limits) for call in request.logits_processors or ()),
        logprobs=alternatives,
        score_prompt=request.echoes and alternatives is not None,
        stop_token_ids=(*(() if request.ignore_eos else defaults.stop_token_ids), *stops),
    )


def draw_seed(request: GenerationRequest) -> int:
    return secrets.randbits(63) if request.seed is None else request.seed % 2**63


def check_ids(tokens: Iterable[int], field: str, limits: ModelLimits) -> None:
    if (largest := max(tokens, default=0)) >= limits.vocab_size:
        message = f"{field} has token id {largest}, but the vocabulary has {limits.vocab_size} ids"
        raise ApiError(400, message, field)


def _processor(call: str | ProcessorCall, limits: ModelLimits) -> Processor:
    call = ProcessorCall(call) if isinstance(call, str) else call
    if call.name not in limits.logits_processors:
        known = ", ".join(sorted(limits.logits_processors)) or "none"
        message = (
            f"logits_processors names {call.name[:100]!r}, and the workers have {known}: "
            "the operator registers one with --logits-processor"
        )
        raise ApiError(400, message, "logits_processors")
    arguments = msgspec.json.encode(call.arguments or {})
    if len(arguments) > MAX_PROCESSOR_BYTES:
        message = f"logits_processors takes at most {MAX_PROCESSOR_BYTES} bytes of arguments each"
        raise ApiError(400, message, "logits_processors")
    return Processor(call.name, arguments.decode())


def _given(value: Value | None, default: Value) -> Value:
    return default if value is None else value
