"""Turns requests into sequences: tokenizes, checks the model's limits, and compiles grammars."""

import asyncio
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from threading import Event
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from common.wire.adapters import Adapter
from common.wire.media import Media
from common.wire.messages import MAX_PROMPT_SCORES, Logprobs, Processor, Sampling
from router.api.http.connection import Connection
from router.api.request.media import attachments_of
from router.api.request.schema import (
    AnyRequest,
    CompletionRequest,
    GenerationRequest,
    ProcessorCall,
)
from router.api.request.translation import chat_of, constraint_of
from router.core.fleet import ModelLimits
from router.core.sequence import ModelKey, RoutedSequence
from router.errors import ApiError, BadField, ClientLeft
from router.text.budget import Budget, PromptTooLong
from router.text.detokenizer import Detokenizer
from router.text.grammar.compiler import Grammar
from router.text.model import TextModel
from router.text.planner import ChatPlan

INLINE_BYTES = 4096
"""Up to this size, tokenizing delays other streams less than a thread would delay this one."""
LANES = {16 << 10: 4, 64 << 10: 4, 256 << 10: 4, 1 << 20: 2, sys.maxsize: 2}
"""By the largest body that it takes, each thread pool's size. A body thus waits only for others of
about its own size."""
INLINE_OBJECTS = 10_000
MAX_GRAMMARS = 16
MAX_PROCESSOR_BYTES = 16 << 10
MAX_BATCH_TOKENS = 1 << 20
"""In all the prompts of a body that has several."""
_CONTEXT = "This model's maximum context length is {} tokens"
"""OpenAI's wording, by which LiteLLM and LangChain recognize this error."""
_NEVER = Event()
"""For work on the event loop, which ends before it could be abandoned."""

Result = TypeVar("Result")
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class ServedModel:
    key: ModelKey
    text: TextModel
    limits: ModelLimits
    adapters: Mapping[str, Adapter]
    adapter: Adapter | None
    """The one that the request's `model` names."""

    @property
    def name(self) -> str:
        """For the answer."""
        return self.adapter.name if self.adapter else self.key.name

    def adapter_digest(self, lora_path: str | None) -> str:
        if not lora_path:
            return self.adapter.digest if self.adapter else ""
        if self.adapter and self.adapter.name != lora_path:
            raise BadField("lora_path", "model and lora_path name different adapters: give one")
        if lora_path not in self.adapters:
            message = (
                f"the adapter {lora_path!r} is not loaded: GET /v1/models lists those that are"
            )
            raise ApiError(404, message, "lora_path", "model_not_found")
        return self.adapters[lora_path].digest


@dataclass(eq=False, slots=True)
class Prompt:
    """One prompt of a request."""

    request: AnyRequest
    model: ServedModel
    sequence: RoutedSequence
    """The sequence of its first choice."""
    text: str | None
    """A completion's prompt, unless the client sent ids."""
    grammar: Grammar | None
    plan: ChatPlan | None
    """For a chat."""
    scores: list[Logprobs] | None = None
    """With `echo`, the logprobs of each prompt token but the first, once they have come."""

    @property
    def tokens(self) -> list[int]:
        return self.sequence.prompt

    @property
    def cached_tokens(self) -> int:
        """The first choice's cache hit. That the other choices share its pages does not count."""
        return self.sequence.cached_tokens

    @property
    def choice_count(self) -> int:
        return self.request.n or 1

    def constrain(self, grammar: str) -> None:
        sampling = replace(self.sequence.sampling, grammar=grammar)
        if self.request.ignore_eos and not sampling.stop_token_ids:
            # A finished grammar allows only stop tokens, so there must be some despite ignore_eos.
            # It gets the model's, and min_tokens bans them while anything else is allowed.
            ends, least = self.model.text.defaults.stop_token_ids, self.sequence.max_new_tokens
            sampling = replace(sampling, stop_token_ids=ends, min_tokens=least)
        self.sequence.sampling = sampling

    def detokenizer(self) -> Detokenizer:
        """A new detokenizer, for one of its choices."""
        skips = self.request.skip_special_tokens is not False
        if self.plan:
            return self.plan.detokenizer(skips)
        pieces = self.model.text.pieces
        detokenizer = Detokenizer(pieces if skips else pieces.showing(pieces.special_texts), True)
        if self.text is None:
            detokenizer.follow(self.tokens)
        return detokenizer

    def copied_bytes(self) -> int:
        """Roughly, the bytes that are repeated for each choice, in its job or in the answer."""
        sampling = self.sequence.sampling
        size = len(sampling.grammar or "") + 16 * len(sampling.logit_bias)
        size += sum(len(processor.arguments) for processor in sampling.processors)
        if self.request.echoes:
            size += 8 * len(self.tokens) if self.text is None else len(self.text)
        if self.request.return_token_ids and not self.plan:
            size += 8 * len(self.tokens)
        return size * self.choice_count


class Preparer:
    """Parses and tokenizes large bodies on threads, so that they do not hold up streams."""

    def __init__(self) -> None:
        self._lanes = {
            size: ThreadPoolExecutor(count, "tokenizer") for size, count in LANES.items()
        }
        self._readers = ThreadPoolExecutor(1, "reader")

    async def read(
        self, read: Callable[[bytes], Result], body: bytes, client: Connection
    ) -> Result:
        """Parse a body, on a thread if it has very many messages or items."""
        # Uvicorn stops reading after a large body, and so would never see the client leave.
        client.flow.resume_reading()
        if body.count(b"{") <= INLINE_OBJECTS:
            return read(body)
        return await _run(self._readers, lambda _: read(body), client)

    async def prepare(
        self, requests: list[AnyRequest], body_bytes: int, model: ServedModel, client: Connection
    ) -> list[Prompt]:
        work = partial(_make_prompts, requests, model)
        if len(requests) == 1 and requests[0].is_tokenized() and not constraint_of(requests[0]):
            return work(_NEVER)
        prompts = await self.tokenize(work, body_bytes, client)
        await _compile_grammars(prompts, model, client)
        return prompts

    async def tokenize(
        self, work: Callable[[Event], Result], body_bytes: int, client: Connection
    ) -> Result:
        """`work` gets an event that is set when the client leaves."""
        if body_bytes <= INLINE_BYTES:
            return work(_NEVER)
        lane = next(lane for size, lane in self._lanes.items() if body_bytes <= size)
        return await _run(lane, work, client)


async def _compile_grammars(prompts: list[Prompt], model: ServedModel, client: Connection) -> None:
    """One after another, so that a body occupies one compiler at most."""
    grammars = {prompt.grammar: "" for prompt in prompts if prompt.grammar}
    if len(grammars) > MAX_GRAMMARS:
        field = next(iter(grammars)).parts[0].field
        raise BadField(field, f"{field} may differ in at most {MAX_GRAMMARS} ways in a body")
    for grammar in grammars:
        grammars[grammar] = await model.text.grammars.compile(grammar)
        if client.closed.done():
            raise ClientLeft
    for prompt in prompts:
        if prompt.grammar:
            prompt.constrain(grammars[prompt.grammar])


async def _run(
    pool: ThreadPoolExecutor, work: Callable[[Event], Result], client: Connection
) -> Result:
    """If the client leaves, work that waits for a thread is dropped, and running work is told."""
    abandoned = Event()
    queued = pool.submit(work, abandoned)
    done = asyncio.wrap_future(queued)
    endings: list[asyncio.Future[Any]] = [done, client.closed]
    try:
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        abandoned.set()
    if queued.cancel():
        raise ClientLeft
    # Waited for, so that the body counts against the router's limits while a thread holds it.
    return await done


def _make_prompts(requests: list[AnyRequest], model: ServedModel, abandoned: Event) -> list[Prompt]:
    """May run on any thread. Grammars are compiled later, by `_compile_grammars`."""
    prompts: list[Prompt] = []
    total = 0
    budget = Budget(model.limits.max_model_len, abandoned)
    for prompt in chain.from_iterable(_prompts_of(request, model, budget) for request in requests):
        total += len(prompt.tokens)
        if prompts and total > MAX_BATCH_TOKENS:
            message = f"the prompts have more than {MAX_BATCH_TOKENS} tokens: send fewer"
            raise BadField("prompt", message)
        prompts.append(prompt)
    _check_scores(prompts)
    return prompts


def _prompts_of(request: AnyRequest, model: ServedModel, budget: Budget) -> Iterator[Prompt]:
    limits = model.limits
    sampling = _sampling(request, model.text.defaults, limits)
    field = "prompt" if isinstance(request, CompletionRequest) else "messages"
    try:
        if isinstance(request, CompletionRequest):
            plan, constraint = None, constraint_of(request)
            grammar = model.text.writer.write(constraint) if constraint else None
            tokenized = _tokenize(request, model.text, budget)
        else:
            plan = model.text.chats.plan(chat_of(request, budget), budget)
            grammar = plan.grammar
            tokenized = iter([(None, *plan.with_media(model.text.media, budget))])
        salt, adapter = request.cache_salt or "", model.adapter_digest(request.lora_path)
        for text, tokens, media in tokenized:
            _check_tokens(tokens, field, limits)
            limit = _max_new_tokens(request, len(tokens), limits)
            seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
            seeded = replace(sampling, seed=seed)
            # Prompt logprobs come with the first token, so one is sampled even for max_tokens=0.
            sequence = RoutedSequence(
                model.key,
                tokens,
                max(limit, 1),
                seeded,
                cache_salt=salt,
                adapter=adapter,
                media=media,
            )
            sequence.has_stop_strings = bool(request.stop_strings)
            yield Prompt(request, model, sequence, text, grammar, plan)
    except PromptTooLong as error:
        raise _too_long(error.tokens, field, limits.max_model_len) from None


def _tokenize(
    request: CompletionRequest, text: TextModel, budget: Budget
) -> Iterator[tuple[str | None, list[int], tuple[Media, ...]]]:
    """Each prompt's text, if it has one, its tokens and its media."""
    sources, encoder = request.prompts(), text.encoder
    special, attachments = request.add_special_tokens is not False, attachments_of(request)

    def encode(source: str) -> list[int]:
        return encoder.encode(source, special, budget)

    for source in sources:
        if isinstance(source, str):
            encoder.check_length(source, budget)
    for source in sources:
        if isinstance(source, str):
            yield source, *text.media.place(source, attachments, encode, budget.check)
        else:
            yield None, *text.media.place_in_ids(source, attachments, budget.check)


def _check_tokens(tokens: list[int], field: str, limits: ModelLimits) -> None:
    if not tokens:
        raise BadField(field, f"{field} must have at least one token")
    if len(tokens) >= limits.max_model_len:
        raise _too_long(len(tokens), field, limits.max_model_len)
    if len(tokens) >= limits.pool_tokens:
        remedy = ", which is what the workers' KV pools hold: raise --kv-tokens"
        raise _too_long(len(tokens), field, limits.pool_tokens, remedy)
    check_ids(tokens, field, limits)


def _max_new_tokens(request: AnyRequest, prompt_tokens: int, limits: ModelLimits) -> int:
    room = limits.max_model_len - prompt_tokens
    wanted = room if request.token_limit is None else request.token_limit
    if request.limit_may_exceed_context:
        wanted = min(wanted, room)
    if wanted > room:
        field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        message = (
            f"{field} is {wanted}, but the prompt's {prompt_tokens} tokens leave {room}. "
            + _CONTEXT.format(limits.max_model_len)
        )
        raise BadField(field, message, "context_length_exceeded")
    if (request.min_tokens or 0) > wanted:
        message = f"min_tokens is {request.min_tokens}, but at most {wanted} can be generated"
        raise BadField("min_tokens", message)
    return wanted


def _check_scores(prompts: list[Prompt]) -> None:
    """The answer repeats a prompt's scores in each of its choices."""
    count = sum(
        len(prompt.tokens) * prompt.choice_count * (3 + (prompt.sequence.sampling.logprobs or 0))
        for prompt in prompts
        if prompt.sequence.sampling.score_prompt
    )
    if count > MAX_PROMPT_SCORES:
        message = (
            f"echo would report {count} numbers for the prompts' tokens, and the most is "
            f"{MAX_PROMPT_SCORES}: ask for fewer prompts, choices or alternatives"
        )
        raise BadField("echo", message)


def _too_long(tokens: int | None, field: str, context: int, remedy: str = "") -> BadField:
    """Anthropic's clients look for the first sentence's wording, and then shorten their chat."""
    count = f"{tokens} tokens > {context - 1} maximum" if tokens else f"more than {context} tokens"
    message = f"the prompt is too long: {count}. {_CONTEXT.format(context)}{remedy}"
    return BadField(field, message, "context_length_exceeded")


def _sampling(request: GenerationRequest, defaults: Sampling, limits: ModelLimits) -> Sampling:
    """The sampling parameters but for seed and grammar, with the model's defaults filled in."""
    stops, biases = request.stop_token_ids or [], request.logit_bias or {}
    check_ids(stops, "stop_token_ids", limits)
    check_ids(biases, "logit_bias", limits)
    biases = {id: bias for id, bias in defaults.logit_bias if id < limits.vocab_size} | biases
    alternatives = request.alternatives()
    top_p, top_k = _given(request.top_p, defaults.top_p), _given(request.top_k, defaults.top_k)
    if top_p == 0:  # The likeliest token is always kept.
        top_p, top_k = 1.0, 1
    return Sampling(
        temperature=_given(request.temperature, defaults.temperature),
        top_p=top_p,
        top_k=max(top_k, 0),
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


def wrong_route(model: ServedModel, problem: str) -> BadField:
    pooling, routes = model.text.pooling, "/v1/chat/completions or /v1/completions"
    if pooling:
        routes = "/v1/rerank or /classify" if pooling.info.labels else "/v1/embeddings"
    message = f"the model {model.key.name!r} {problem}: use {routes}"
    if not pooling:
        message += ", or start its workers with --is-embedding"
    return BadField("model", message, "model_not_supported")


def check_ids(tokens: Iterable[int], field: str, limits: ModelLimits) -> None:
    if (largest := max(tokens, default=0)) >= limits.vocab_size:
        message = f"{field} has token id {largest}, but the vocabulary has {limits.vocab_size} ids"
        raise BadField(field, message)


def _processor(call: str | ProcessorCall, limits: ModelLimits) -> Processor:
    call = ProcessorCall(call) if isinstance(call, str) else call
    if call.name not in limits.logits_processors:
        known = ", ".join(sorted(limits.logits_processors)) or "none"
        message = (
            f"logits_processors names {call.name[:100]!r}, and the workers have {known}: "
            "the operator registers one with --logits-processor"
        )
        raise BadField("logits_processors", message)
    arguments = msgspec.json.encode(call.arguments or {})
    if len(arguments) > MAX_PROCESSOR_BYTES:
        message = f"logits_processors takes at most {MAX_PROCESSOR_BYTES} bytes of arguments each"
        raise BadField("logits_processors", message)
    return Processor(call.name, arguments.decode())


def _given(value: Value | None, default: Value) -> Value:
    return default if value is None else value
