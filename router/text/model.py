"""A model's tokenizer, chat template and generation defaults, from the files that a worker sent."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from tokenizers import Tokenizer

from common.wire.info import ModelFiles
from common.wire.messages import Sampling
from router.text.detokenizer import Pieces
from router.text.encoder import Encoder

_FILE_NAME = re.compile(r"\w[\w.-]*\.(json|jinja|txt|model|tiktoken)", re.ASCII)


class _GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None


def import_transformers() -> Any:
    """Transformers' `AutoTokenizer`. This takes seconds, so it is done while workers start."""
    # Transformers imports torch if it can find it, which would triple the time and the memory.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    return AutoTokenizer


@dataclass(frozen=True)
class TextModel:
    encoder: Encoder
    pieces: Pieces
    defaults: Sampling
    """Its `stop_token_ids` are the model's end tokens."""
    unsupported_defaults: list[str]
    _templates: Any

    @classmethod
    def load(cls, files: ModelFiles) -> "TextModel":
        with TemporaryDirectory(prefix="baton-tokenizer-") as folder:
            for name, content in files.items():
                if not _FILE_NAME.fullmatch(name):
                    raise ValueError(f"{name!r} is not the name of a tokenizer's file")
                Path(folder, name).write_bytes(content)
            loaded = import_transformers().from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        tokenizer: Tokenizer = loaded.backend_tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        source = files.get("generation_config.json") or files.get("config.json") or b"{}"
        config = msgspec.json.decode(source, type=_GenerationConfig)
        unsupported = ["repetition_penalty"] if config.repetition_penalty not in (None, 1) else []
        unsupported += ["min_p"] if config.min_p else []
        model = cls(
            Encoder(tokenizer),
            Pieces(tokenizer),
            _defaults(config, loaded.eos_token_id),
            unsupported,
            loaded,
        )
        model._warm_up()
        return model

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        """The conversation as a prompt. Transformers runs the template in Jinja's sandbox."""
        if not self._templates.chat_template:
            raise ValueError("this model has no chat template: use /v1/completions")
        try:
            return self._templates.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the model's chat template refused the messages: {error}") from None

    def _warm_up(self) -> None:
        """Start the tokenizer's threads and compile the template ahead of the first request."""
        self.encoder.encode("a " * 4096, False, 4096)
        with suppress(ValueError):  # The first chat reports it, and completions still work.
            self.render_chat([{"role": "user", "content": "Hello"}])


def _defaults(config: _GenerationConfig, tokenizer_end: int | None) -> Sampling:
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    fields = {
        "temperature": 1.0 if config.temperature is None else config.temperature,
        "top_p": config.top_p or 1.0,
        "top_k": max(config.top_k or 0, 0),
        "stop_token_ids": sorted({end for end in [*ends, tokenizer_end] if end is not None}),
    }
    return msgspec.convert(fields, Sampling)
