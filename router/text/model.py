"""A model's tokenizer, chat template and generation defaults, from the files that a worker sent."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import msgspec
from tokenizers import Tokenizer

from common.wire.info import ModelFiles, generation_config
from common.wire.messages import Sampling
from common.wire.pooling import POOLING_FILE, PoolingInfo
from common.wire.vocabulary import added_tokens
from router.media.files import MediaLimits
from router.media.placing import MediaPlacer
from router.text.budget import Budget
from router.text.chat import ReasoningParser
from router.text.detokenizer import Pieces
from router.text.encoder import Encoder
from router.text.grammar.checker import GrammarChecker
from router.text.grammar.writer import GrammarWriter
from router.text.planner import ChatPlanner
from router.text.pooling import PoolingText, adapt_tokenizer
from router.text.template import ChatTemplate
from router.text.tokenizer import load_tokenizer


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _ModelConfig(_Ends):
    model_type: str = ""
    text_config: _Ends | None = None


class _GenerationConfig(_Ends):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None
    suppress_tokens: list[int] | None = None


_C = TypeVar("_C", bound=_Ends)


@dataclass(frozen=True)
class TextOptions:
    """The router's flags that override what the model's files say."""

    chat_template: str | None = None
    """Jinja source, not a path."""
    tool_parser: str = "auto"
    reasoning_parser: ReasoningParser = "auto"
    media_limits: MediaLimits = field(default_factory=MediaLimits)


@dataclass(frozen=True)
class TextModel:
    encoder: Encoder
    pieces: Pieces
    defaults: Sampling
    """Its `stop_token_ids` are the model's end tokens."""
    chats: ChatPlanner
    grammars: GrammarChecker
    writer: GrammarWriter
    tokenizer_info: dict[str, object]
    """For /tokenizer_info."""
    media: MediaPlacer
    pooling: PoolingText | None = None
    """For a model that embeds or scores."""

    @classmethod
    def load(cls, files: ModelFiles, options: TextOptions | None = None) -> "TextModel":
        options = options or TextOptions()
        model = _read_config(files.get("config.json"), _ModelConfig)
        loaded = load_tokenizer(files, model.model_type)
        _complete_template(loaded, files, model.model_type)
        tokenizer: Tokenizer = loaded.backend_tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        info = msgspec.json.decode(files.get(POOLING_FILE, b"null"), type=PoolingInfo | None)
        if info:
            adapt_tokenizer(loaded, info, files.get("tokenizer_config.json", b"{}"))
        config = _read_config(generation_config(files), _GenerationConfig)
        defaults = _defaults(config, _end_tokens(config, model, loaded.eos_token_id))
        encoder, ends = Encoder(tokenizer), defaults.stop_token_ids
        template = ChatTemplate(loaded, options.chat_template, options.tool_parser, encoder, ends)
        defaults = msgspec.structs.replace(defaults, stop_token_ids=tuple(template.end_tokens))
        if options.chat_template is not None:
            template.check()
        # Workers read this file as it is, without what Transformers may add to it.
        vocabulary = files.get("tokenizer.json") or tokenizer.to_str().encode()
        writer, pieces = GrammarWriter(added_tokens(vocabulary)), Pieces(tokenizer)
        chats = ChatPlanner(template, options.reasoning_parser, pieces, writer)
        encoder.encode("a " * 4096, False, Budget())  # Starts the tokenizer's threads.
        checker = GrammarChecker(vocabulary)
        media = MediaPlacer(files, tokenizer.token_to_id, options.media_limits)
        pooling = PoolingText(info, loaded, encoder, template) if info else None
        about = _describe(loaded)
        return cls(encoder, pieces, defaults, chats, checker, writer, about, media, pooling)


def _read_config(content: bytes | None, kind: type[_C]) -> _C:
    # Python wrote it, so it may hold Infinity, which msgspec does not parse.
    return msgspec.convert(json.loads(content or b"{}"), kind, strict=False)


def _describe(tokenizer: Any) -> dict[str, object]:
    tokens = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token")}
    template = tokenizer.chat_template
    return {
        "tokenizer_class": type(tokenizer).__name__,
        # Clients render it, so of several they get the one for a chat without tools.
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        **tokens,
        **tokenizer.special_tokens_map,
    }


def _complete_template(loaded: Any, files: ModelFiles, model_type: str) -> None:
    """Gives transformers' tokenizer the chat template that it lacks or that does not work."""
    if not loaded.chat_template and "chat_template.json" in files:
        # Some models with a vision tower have a template only in their processor's file.
        processor = msgspec.json.decode(files["chat_template.json"], type=dict)
        loaded.chat_template = processor.get("chat_template")
    if not loaded.chat_template and model_type == "deepseek_v32":
        loaded.chat_template = _own_template("deepseek_v32")
    elif model_type == "deepseek_v3" and _breaks_calls(own := loaded.chat_template):
        thinks = "{% set thinks = true %}" if "<think>" in own else ""
        loaded.chat_template = {"default": own, "tool_use": thinks + _own_template("deepseek_v3")}


def _breaks_calls(template: object) -> TypeGuard[str]:
    """Whether it is the first DeepSeek-V3's or R1's. Those open only a chat's first call and first
    result. `is_last_user` came with the revision that mended this."""
    is_deepseeks = isinstance(template, str) and "ns.is_output_first" in template
    return is_deepseeks and "ns.is_last_user" not in str(template)


def _own_template(name: str) -> str:
    return Path(__file__).with_name(f"{name}.jinja").read_text("utf-8")


def _end_tokens(generation: _Ends, model: _ModelConfig, tokenizers: int | None) -> list[int]:
    """The tokenizer's, and those of the first configuration that names any."""
    stated = (each.eos_token_id for each in (generation, model, model.text_config) if each)
    first = next((each for each in stated if each is not None), None)
    ends = [*first, tokenizers] if isinstance(first, list) else [first, tokenizers]
    return sorted({end for end in ends if end is not None and end >= 0})


def _defaults(config: _GenerationConfig, end_tokens: list[int]) -> Sampling:
    fields = {
        "temperature": 1.0 if config.temperature is None else config.temperature,
        "top_p": config.top_p or 1.0,
        "top_k": max(config.top_k or 0, 0),
        "min_p": config.min_p or 0.0,
        "repetition_penalty": config.repetition_penalty or 1.0,
        "logit_bias": [(token, -100) for token in config.suppress_tokens or ()],
        "stop_token_ids": end_tokens,
    }
    return msgspec.convert(fields, Sampling)
