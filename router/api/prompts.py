"""Turns checked requests into sequences that the fleet can serve, or refuses them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from threading import Event

from msgspec.structs import replace

from common.wire.messages import MAX_PROMPT_SCORES, Logprobs
from router.api.http.errors import ApiError
from router.api.openai.constraints import constraint_of
from router.api.openai.conversation import chat_of
from router.api.openai.schema import AnyRequest, CompletionRequest
from router.api.sampling import check_ids, draw_seed, make_sampling
from router.core.fleet import ModelLimits
from router.core.sequence import ModelKey, RoutedSequence
from router.text.budget import Budget, PromptTooLong
from router.text.detokenizer import Detokenizer, Pieces
from router.text.encoder import Encoder
from router.text.grammar.compiler import Grammar
from router.text.model import TextModel
from router.text.planner import ChatPlan

MAX_BATCH_TOKENS = 1 << 20
"""In all the prompts of a body that has several."""


@dataclass(frozen=True, slots=True)
class ServedModel:
    key: ModelKey
    text: TextModel
    limits: ModelLimits


@dataclass(eq=False, slots=True)
class Prompt:
    """One prompt of a request."""

    request: AnyRequest
    sequence: RoutedSequence
    """That of its first choice."""
    text: str | None
    """A completion's prompt, unless the client sent ids."""
    grammar: Grammar | None
    plan: ChatPlan | None
    """For a chat."""
    scores: list[Logprobs] | None = None
    """Of each token but the first, once they have come."""

    @property
    def tokens(self) -> list[int]:
        return self.sequence.prompt

    @property
    def cached_tokens(self) -> int:
        """As its first choice found them. The others share that one's pages, which is no hit."""
        return self.sequence.cached_tokens

    @property
    def choice_count(self) -> int:
        return self.request.n or 1

    def constrain(self, grammar: str, end_tokens: tuple[int, ...]) -> None:
        sampling = replace(self.sequence.sampling, grammar=grammar)
        if self.request.ignore_eos and not sampling.stop_token_ids:
            # A grammar may leave nothing but to stop. Without a stop token of the client's, that
            # takes one of the model's, which is put off while it can be.
            least = self.sequence.max_new_tokens
            sampling = replace(sampling, stop_token_ids=end_tokens, min_tokens=least)
        self.sequence.sampling = sampling

    def detokenizer(self, pieces: Pieces) -> Detokenizer:
        """For one of its choices."""
        skips = self.request.skip_special_tokens is not False
        if self.plan:
            return self.plan.detokenizer(skips)
        detokenizer = Detokenizer(pieces if skips else pieces.showing(pieces.special_texts), True)
        if self.text is None:
            detokenizer.follow(self.tokens)
        return detokenizer

    def copied_bytes(self) -> int:
        """Roughly, what its choices each carry to a worker, and repeat in the answer."""
        sampling = self.sequence.sampling
        size = len(sampling.grammar or "") + 16 * len(sampling.logit_bias)
        size += sum(len(processor.arguments) for processor in sampling.processors)
        if self.request.echoes:
            size += 8 * len(self.tokens) if self.text is None else len(self.text)
        if self.request.return_token_ids and not self.plan:
            size += 8 * len(self.tokens)
        return size * self.choice_count


def make_prompts(requests: list[AnyRequest], model: ServedModel, abandoned: Event) -> list[Prompt]:
    """May run on any thread. The sequences still lack their grammars."""
    prompts: list[Prompt] = []
    total = 0
    budget = Budget(model.limits.max_model_len, abandoned)
    for prompt in chain.from_iterable(_prompts_of(request, model, budget) for request in requests):
        total += len(prompt.tokens)
        if prompts and total > MAX_BATCH_TOKENS:
            message = f"the prompts have more than {MAX_BATCH_TOKENS} tokens: send fewer"
            raise ApiError(400, message, "prompt")
        prompts.append(prompt)
    _check_scores(prompts)
    return prompts


def _prompts_of(request: AnyRequest, model: ServedModel, budget: Budget) -> Iterator[Prompt]:
    limits = model.limits
    sampling = make_sampling(request, model.text.defaults, limits)
    field = "prompt" if isinstance(request, CompletionRequest) else "messages"
    try:
        if isinstance(request, CompletionRequest):
            plan, constraint = None, constraint_of(request)
            grammar = model.text.grammar(constraint) if constraint else None
            tokenized = _tokenize(request, model.text.encoder, budget)
        else:
            plan = model.text.chats.plan(chat_of(request, budget), budget)
            grammar, tokenized = plan.grammar, iter([(None, plan.tokens(budget))])
        salt = request.cache_salt or ""
        for text, tokens in tokenized:
            _check_tokens(tokens, field, limits)
            limit = _max_new_tokens(request, len(tokens), limits)
            seeded = replace(sampling, seed=draw_seed(request))
            # Scores come with the first token, so that one is drawn even if it is not wanted.
            sequence = RoutedSequence(model.key, tokens, max(limit, 1), seeded, cache_salt=salt)
            yield Prompt(request, sequence, text, grammar, plan)
    except PromptTooLong as error:
        raise _too_long(
            str(error.tokens or f"more than {limits.max_model_len}"), field, limits
        ) from None


def _tokenize(
    request: CompletionRequest, encoder: Encoder, budget: Budget
) -> Iterator[tuple[str | None, list[int]]]:
    """Each prompt's text, if it has one, and its tokens."""
    sources = request.prompts()
    for source in sources:
        if isinstance(source, str):
            encoder.check_length(source, budget)
    for source in sources:
        if isinstance(source, str):
            yield source, encoder.encode(source, request.add_special_tokens is not False, budget)
        else:
            yield None, source


def _check_tokens(tokens: list[int], field: str, limits: ModelLimits) -> None:
    if not tokens:
        raise ApiError(400, f"{field} must have at least one token", field)
    if len(tokens) >= limits.max_model_len:
        raise _too_long(str(len(tokens)), field, limits)
    if len(tokens) >= limits.pool_tokens:
        message = (
            f"the prompt has {len(tokens)} tokens, and the workers' KV pools fit at most "
            f"{limits.pool_tokens - 1}: shorten it, or raise --kv-tokens"
        )
        raise ApiError(400, message, field, "context_length_exceeded")
    check_ids(tokens, field, limits)


def _max_new_tokens(request: AnyRequest, prompt_tokens: int, limits: ModelLimits) -> int:
    room = limits.max_model_len - prompt_tokens
    wanted = room if request.token_limit is None else request.token_limit
    if wanted > room:
        field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        message = (
            f"{field} is {wanted}, but the prompt's {prompt_tokens} tokens leave {room} of the "
            f"model's maximum context length of {limits.max_model_len}"
        )
        raise ApiError(400, message, field, "context_length_exceeded")
    if (request.min_tokens or 0) > wanted:
        message = f"min_tokens is {request.min_tokens}, but at most {wanted} can be generated"
        raise ApiError(400, message, "min_tokens")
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
        raise ApiError(400, message, "echo")


def _too_long(count: str, field: str, limits: ModelLimits) -> ApiError:
    message = (
        f"the prompt has {count} tokens, which leaves no room for output in the model's maximum "
        f"context length of {limits.max_model_len}"
    )
    return ApiError(400, message, field, "context_length_exceeded")
