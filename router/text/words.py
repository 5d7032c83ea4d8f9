"""Mends published tokenizer.json files that have another model's pattern for words.

They give other tokens than the model was trained on, above all for scripts with combining marks,
such as Hindi and Thai. transformers mends only some of them, depending on its release.
"""

import json

_TEKKENS_MARK = b'"<SPECIAL_999>"'
"""The last of the ids that Mistral's Tekken reserves."""
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _ENDINGS = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def _words(*kinds: str) -> str:
    return "|".join([*kinds, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


LLAMA3 = _words(_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*")
QWEN2 = _words(_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*")
QWEN3_5 = _words(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
TEKKEN = _words(
    f"{_LEAD}{_UPPER}*{_LOWER}+",
    f"{_LEAD}{_UPPER}+{_LOWER}*",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
)


def with_own_words(tokenizer_json: bytes, model_type: str) -> bytes:
    """Any other tokenizer comes back unchanged."""
    if _TEKKENS_MARK in tokenizer_json:  # Mistral Small 3.1, and the models made from it.
        wrong, right = LLAMA3, TEKKEN
    elif model_type.startswith("qwen3_5"):  # Copies that were saved by `Qwen2Tokenizer`.
        wrong, right = QWEN2, QWEN3_5
    else:
        return tokenizer_json
    return tokenizer_json.replace(json.dumps(wrong).encode(), json.dumps(right).encode())
