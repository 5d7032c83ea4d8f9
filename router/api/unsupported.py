"""Refuses the fields that would change the answer, and that a route does not support."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from router.api.body import decode
from router.api.errors import ApiError
from router.api.schema import ChatRequest

_LONGEST_NEUTRAL_VALUE = 256

NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "length_penalty": (1,),
    "typical_p": (1,),
    "top_a": (0,),
    "no_repeat_ngram_size": (0,),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "min_new_tokens": (0,),
    "sampling_seed": (),
    "repeat_penalty": (1,),
    "stop_regex": ([],),
    "stop_sequences": ([],),
    "custom_logit_processor": (),
    "custom_params": ({},),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "input_ids": (),
    "truncate_prompt_tokens": (),
    "add_special_tokens": (),
    "return_tokens_as_token_ids": (False,),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "guided_whitespace_pattern": (),
    "grammar": (),
    "structural_tag": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "documents": ([],),
    "instructions": ("",),
    "system": ("", []),
    "images": ([],),
    "reasoning_effort": (),
    "reasoning": (),
    "enable_thinking": (),
    "thinking": (),
    "thinking_token_budget": (),
    "separate_reasoning": (True,),
    "include_reasoning": (True,),
    "verbosity": ("medium",),
    "modalities": (["text"],),
    "audio": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "lora_path": (),
    "extra_key": ("",),  # SGLang's second salt. To ignore it would share what is meant to be apart.
}
"""With the values that would change nothing. A route may support some of them."""

_PLAIN_TEXT: tuple[Any, ...] = ({}, {"format": {"type": "text"}})
_CHAT_NEUTRAL_VALUES = NEUTRAL_VALUES | {"text": _PLAIN_TEXT}
"""In a chat, `text` can only be the Responses API's format. Elsewhere it may name a prompt."""


class Unsupported:
    """The fields of `neutral` that `shape`, a route's request, does not have."""

    def __init__(
        self, shape: type[msgspec.Struct], neutral: Mapping[str, tuple[Any, ...]] | None = None
    ) -> None:
        if neutral is None:
            neutral = _CHAT_NEUTRAL_VALUES if shape is ChatRequest else NEUTRAL_VALUES
        self.neutral = {k: v for k, v in neutral.items() if k not in shape.__struct_fields__}
        self._shape = msgspec.defstruct("Unsupported", [(k, Raw, None) for k in self.neutral])

    def refuse(self, body: bytes) -> None:
        values = msgspec.structs.astuple(decode(body, self._shape))
        for (name, neutral), raw in zip(self.neutral.items(), values, strict=True):
            if raw is not None and (
                len(raw) > _LONGEST_NEUTRAL_VALUE or decode(raw, object) not in (None, *neutral)
            ):
                raise unsupported(name)


def unsupported(name: str) -> ApiError:
    message = f"{name} is not supported with this value: leave it out"
    return ApiError(400, message, name, "unsupported_parameter")
