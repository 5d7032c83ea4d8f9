"""/tokenize and /detokenize, in the forms that vLLM and SGLang share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from common.wire.messages import Count
from router.api.body import MAX_BODY_CHOICES, decode
from router.api.conversation import chat_of
from router.api.errors import ApiError
from router.api.prompts import ServedModel
from router.api.sampling import check_ids
from router.api.schema import ChatMessage, ChatRequest, JsonObject, Name, ToolChoice, ToolDefinition
from router.api.unsupported import Unsupported
from router.text.detokenizer import Detokenizer
from router.text.encoder import PromptTooLong

MAX_TOKENS = 1 << 18
"""In one body, unless the model's context is longer. Texts are counted to see if they fit."""


class TokenizeRequest(Struct):
    """Either `prompt` or `messages`."""

    model: Name | None = None
    prompt: str | Annotated[list[str], Meta(max_length=MAX_BODY_CHOICES)] | None = None
    add_special_tokens: bool | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    reasoning_effort: Annotated[str, Meta(max_length=64)] | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def run(self, model: ServedModel) -> dict[str, Any]:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        field = "messages" if self.prompt is None else "prompt"
        source = self._render(model) if self.prompt is None else self.prompt
        special = self.add_special_tokens
        special = field == "prompt" if special is None else special
        lists = _encode([source] if isinstance(source, str) else source, special, field, model)
        counts = [len(tokens) for tokens in lists]
        tokens, count = (lists[0], counts[0]) if isinstance(source, str) else (lists, counts)
        return {"tokens": tokens, "count": count, "max_model_len": model.limits.max_model_len}

    def _render(self, model: ServedModel) -> str:
        shared = set(self.__struct_fields__) & set(ChatRequest.__struct_fields__)
        request = ChatRequest(**{name: getattr(self, name) for name in shared})
        return model.text.chats.plan(chat_of(request)).prompt


class DetokenizeRequest(Struct):
    tokens: list[Count | list[Count]]
    model: Name | None = None
    skip_special_tokens: bool | None = None

    def run(self, model: ServedModel) -> dict[str, Any]:
        kinds = set(map(type, self.tokens))
        if len(kinds) > 1:
            raise ApiError(400, "tokens must be ids or lists of ids, not both", "tokens")
        lists: Any = self.tokens if list in kinds else [self.tokens]
        if sum(map(len, lists)) > (most := _most_tokens(model)):
            raise ApiError(400, f"tokens may have at most {most} ids", "tokens")
        pieces = model.text.pieces
        if self.skip_special_tokens is False:
            pieces = pieces.showing(pieces.special_texts)
        texts = []
        for tokens in lists:
            check_ids(tokens, "tokens", model.limits)
            texts.append("".join(map(Detokenizer(pieces, continues_prompt=False).push, tokens)))
        text = texts if list in kinds else texts[0]
        return {"text": text, "prompt": text}


_UNSUPPORTED = Unsupported(
    TokenizeRequest,
    {"chat_template": (), "documents": ([],), "functions": ([],), "return_token_strs": (False,)},
)


def read_tokenize(body: bytes) -> TokenizeRequest:
    request = decode(body, TokenizeRequest)
    _UNSUPPORTED.refuse(body)
    return request


def read_detokenize(body: bytes) -> DetokenizeRequest:
    return decode(body, DetokenizeRequest)


def _encode(texts: list[str], special: bool, field: str, model: ServedModel) -> list[list[int]]:
    lists, room = [], _most_tokens(model)
    try:
        for text in texts:
            lists.append(model.text.encoder.encode(text, special, room))
            if (room := room - len(lists[-1])) < 0:
                raise PromptTooLong
    except PromptTooLong:
        raise ApiError(400, f"{field} has more than {_most_tokens(model)} tokens", field) from None
    return lists


def _most_tokens(model: ServedModel) -> int:
    return max(MAX_TOKENS, model.limits.max_model_len)
