"""Mends the tokenizer.json of Mistral Small 3.1 and of the models that were made from it.

It has Tekken's vocabulary with Llama 3's pattern for words, which gives other tokens than the model
was trained on for camelCase and for scripts with combining marks, such as Hindi and Thai.
transformers' `fix_mistral_regex` would miss copies that transformers 5 has saved.
"""

import json

_MARK = b'"<SPECIAL_999>"'
"""The last of the ids that Tekken reserves."""
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BEFORE_WORD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        _BEFORE_WORD + r"\p{L}+",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        _SPACES,
    ]
)
TEKKEN_WORDS = "|".join(
    [
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)


def with_tekkens_words(tokenizer_json: bytes) -> bytes:
    """Any other tokenizer comes back unchanged."""
    if _MARK not in tokenizer_json:
        return tokenizer_json
    wrong, right = (json.dumps(words).encode() for words in (LLAMA_WORDS, TEKKEN_WORDS))
    return tokenizer_json.replace(wrong, right)
