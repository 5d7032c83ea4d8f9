"""Loads a model's tokenizer so that it gives the tokens that the model was trained on."""

import json
import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.wire.info import ModelFiles
from router.text.words import with_own_words

_FILE_NAME = re.compile(
    r"(additional_chat_templates/)?\w[\w.-]*\.(json|jinja|txt|model|tiktoken)", re.ASCII
)
_LLAMAS = ("LlamaTokenizer", "LlamaTokenizerFast")
_REBUILDING = (*_LLAMAS, "Qwen2Tokenizer", "Qwen2TokenizerFast")
"""In transformers 5 these replace the file's normalizer and pattern for words with their own. That
is wrong for Llama 2, and for the models that only borrow the name, such as DeepSeek's."""


def import_transformers() -> Any:
    """Returns `AutoTokenizer`. The import takes seconds, so it is done while workers start."""
    # Transformers imports torch if it can find it, which would triple the time and the memory.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    return AutoTokenizer


def load_tokenizer(files: ModelFiles, model_type: str) -> Any:
    """Transformers' tokenizer. None of the model's code runs."""
    kind = import_transformers()
    config = json.loads(files.get("tokenizer_config.json", b"{}"))
    named, starts = config.get("tokenizer_class"), config.get("add_bos_token")
    # A tiktoken vocabulary's own class is such code. The worker has made a tokenizer.json of it.
    if "tiktoken.model" in files or (named in _REBUILDING and _file_decides(files, config)):
        from transformers import PreTrainedTokenizerFast

        kind = PreTrainedTokenizerFast
    with TemporaryDirectory(prefix="baton-tokenizer-") as folder:
        for name, content in files.items():
            if not _FILE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not the name of a tokenizer's file")
            Path(folder, name).parent.mkdir(exist_ok=True)
            mended = with_own_words(content, model_type) if name == "tokenizer.json" else content
            Path(folder, name).write_bytes(mended)
        loaded = kind.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, fix_mistral_regex=False
        )
    if named in _LLAMAS:
        _name_llamas_ends(loaded)
        # transformers 4 followed this entry for these classes, and DeepSeek's models count on that.
        if starts is not None:
            set_special_ends(loaded, start=bool(starts))
    return loaded


def _file_decides(files: ModelFiles, config: dict[str, Any]) -> bool:
    """Two kinds of SentencePiece vocabulary need the class. Only it applies `add_prefix_space`, as
    Yi asks. And by Llama 2's file, a normalized `</s>` is spelled out unless it follows a space."""
    if b'"ByteLevel"' in (content := files.get("tokenizer.json", b"{}")):
        return True
    added = json.loads(content).get("added_tokens", [])
    added += config.get("added_tokens_decoder", {}).values()
    return config.get("add_prefix_space") is None and not any(t.get("normalized") for t in added)


def _name_llamas_ends(loaded: Any) -> None:
    """As its class does, if the configuration names none."""
    for name, usual in ("bos_token", "<s>"), ("eos_token", "</s>"):
        if getattr(loaded, name) is None and usual in loaded.get_added_vocab():
            setattr(loaded, name, usual)


def set_special_ends(loaded: Any, start: bool | None = None, end: bool | None = None) -> None:
    """Whether a text gains a start token and an end token. None keeps what it does."""
    added = loaded.backend_tokenizer.encode("a").special_tokens_mask
    before = bool(added[0]), bool(added[-1])
    wanted = before[0] if start is None else start, before[1] if end is None else end
    if wanted != before:
        loaded.add_bos_token, loaded.add_eos_token = wanted
