"""Turns a checked request into a sequence that the fleet can serve, or refuses it."""

from router.api.errors import ApiError
from router.api.schema import ChatRequest, CompletionRequest
from router.core.fleet import Limits
from router.core.sequence import ModelKey, Sequence
from router.text.encoder import PromptTooLong
from router.text.model import TextModel

AnyRequest = ChatRequest | CompletionRequest


def make_sequence(request: AnyRequest, key: ModelKey, model: TextModel, limits: Limits) -> Sequence:
    """May run on any thread."""
    sampling = request.sampling(model.defaults)
    _check_ids(request.stop_token_ids or [], "stop_token_ids", limits)
    field = "messages" if isinstance(request, ChatRequest) else "prompt"
    try:
        prompt = _tokens(request, model, limits.max_model_len)
    except PromptTooLong:
        raise _too_long(f"more than {limits.max_model_len}", field, limits) from None
    if not prompt:
        raise ApiError(400, f"{field} must have at least one token", field)
    if len(prompt) >= limits.max_model_len:
        raise _too_long(str(len(prompt)), field, limits)
    if len(prompt) >= limits.pool_tokens:
        message = (
            f"the prompt has {len(prompt)} tokens, and the workers' KV pools fit at most "
            f"{limits.pool_tokens - 1}: shorten it, or raise --kv-tokens"
        )
        raise ApiError(400, message, field, "context_length_exceeded")
    _check_ids(prompt, field, limits)
    return Sequence(key, prompt, _max_new_tokens(request, len(prompt), limits), sampling)


def _tokens(request: AnyRequest, model: TextModel, limit: int) -> list[int]:
    if isinstance(request, CompletionRequest):
        prompt = request.single_prompt()
        return model.encoder.encode(prompt, True, limit) if isinstance(prompt, str) else prompt
    try:
        text = model.render_chat(request.conversation())
    except ValueError as error:
        raise ApiError(400, str(error), "messages") from None
    return model.encoder.encode(text, False, limit)  # The template writes the special tokens.


def _max_new_tokens(request: AnyRequest, prompt_tokens: int, limits: Limits) -> int:
    room = limits.max_model_len - prompt_tokens
    wanted = request.max_completion_tokens or request.max_tokens or room
    if wanted > room:
        field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        message = (
            f"{field} is {wanted}, but the prompt's {prompt_tokens} tokens leave {room} of the "
            f"model's maximum context length of {limits.max_model_len}"
        )
        raise ApiError(400, message, field, "context_length_exceeded")
    return wanted


def _check_ids(tokens: list[int], field: str, limits: Limits) -> None:
    if (largest := max(tokens, default=0)) >= limits.vocab_size:
        message = f"{field} has token id {largest}, but the vocabulary has {limits.vocab_size} ids"
        raise ApiError(400, message, field)


def _too_long(count: str, field: str, limits: Limits) -> ApiError:
    message = (
        f"the prompt has {count} tokens, which leaves no room for output in the model's maximum "
        f"context length of {limits.max_model_len}"
    )
    return ApiError(400, message, field, "context_length_exceeded")
