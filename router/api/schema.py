"""The fields that the generating routes take, and those that they refuse. Null means absent."""

import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw

from common.wire.messages import MAX_TOP_LOGPROBS, Count, Sampling
from router.api.body import decode
from router.api.errors import ApiError

MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256

_Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
_TokenCount = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "min_p": (0,),
    "typical_p": (1,),
    "min_tokens": (0,),
    "max_new_tokens": (),
    "stop_regex": ([],),
    "logit_bias": ({},),
    "logits_processors": ([],),
    "custom_logit_processor": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "add_special_tokens": (),
    "return_tokens_as_token_ids": (False,),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "skip_special_tokens": (True,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "documents": ([],),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "modalities": (["text"],),
    "audio": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "lora_path": (),
}
"""Fields that would change the answer and are not supported, with the values that would not."""

_Unsupported = msgspec.defstruct("_Unsupported", [(name, Raw, None) for name in NEUTRAL_VALUES])
_LONGEST_NEUTRAL_VALUE = 256


def refuse_unsupported(body: bytes) -> None:
    values = msgspec.structs.astuple(decode(body, _Unsupported))
    for (name, neutral), raw in zip(NEUTRAL_VALUES.items(), values, strict=True):
        if raw is not None and (
            len(raw) > _LONGEST_NEUTRAL_VALUE or decode(raw, object) not in (None, *neutral)
        ):
            raise _unsupported(name)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class GenerationRequest(msgspec.Struct, kw_only=True):
    model: Annotated[str, Meta(max_length=1024)] | None = None
    max_tokens: _TokenCount | None = None
    max_completion_tokens: _TokenCount | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=64)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    top_logprobs: _Alternatives | None = None

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    def alternatives(self) -> int | None:
        """How many top logprobs to report, or None for no logprobs at all."""
        raise NotImplementedError

    def is_tokenized(self) -> bool:
        return False

    def sampling(self, defaults: Sampling) -> Sampling:
        ends = () if self.ignore_eos else defaults.stop_token_ids
        return Sampling(
            temperature=defaults.temperature if self.temperature is None else self.temperature,
            top_p=defaults.top_p if self.top_p is None else self.top_p,
            top_k=defaults.top_k if self.top_k is None else max(self.top_k, 0),
            seed=secrets.randbits(63) if self.seed is None else self.seed % 2**63,
            logprobs=self.alternatives(),
            stop_token_ids=(*ends, *(self.stop_token_ids or ())),
        )


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[Count | str | list[Count]]
    logprobs: _Alternatives | None = None

    def alternatives(self) -> int | None:
        if self.top_logprobs:
            message = "top_logprobs is for chats: give the number as logprobs"
            raise ApiError(400, message, "top_logprobs")
        return self.logprobs

    def is_tokenized(self) -> bool:
        return isinstance(self.prompt, list) and not any(type(p) is str for p in self.prompt[:1])

    def single_prompt(self) -> str | list[int]:
        prompt: Any = self.prompt
        if isinstance(prompt, str) or set(map(type, prompt)) <= {int}:
            return prompt
        if len(prompt) > 1:
            raise ApiError(400, "prompt must be one text or one list of token ids", "prompt")
        return prompt[0]


class ContentPart(msgspec.Struct):
    type: Annotated[str, Meta(max_length=64)]
    text: str | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[Raw] | None = None
    function_call: dict[str, Raw] | None = None


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    logprobs: bool | None = None

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None

    def conversation(self) -> list[dict[str, Any]]:
        """The messages as chat templates expect them."""
        return [_plain(message, f"messages[{i}]") for i, message in enumerate(self.messages)]


def _plain(message: ChatMessage, path: str) -> dict[str, Any]:
    for name in ("tool_calls", "function_call"):
        if getattr(message, name):
            raise _unsupported(f"{path}.{name}")
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"{path}.content is required", f"{path}.content")
    if isinstance(content, list):
        for index, part in enumerate(content):
            if part.type != "text" or part.text is None:
                param = f"{path}.content[{index}]"
                raise ApiError(400, f"{param} is a {part.type!r} part without text", param)
        content = "\n".join(part.text or "" for part in content)
    role = "system" if message.role == "developer" else message.role
    named = {"name": message.name} if message.name else {}
    return {"role": role, "content": content or "", **named}


def _unsupported(name: str) -> ApiError:
    message = f"{name} is not supported with this value: leave it out"
    return ApiError(400, message, name, "unsupported_parameter")
