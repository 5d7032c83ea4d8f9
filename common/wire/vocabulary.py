"""A model's tokens as grammars see them. The router and the workers must agree on that."""

from types import SimpleNamespace

import msgspec
from llguidance import LLParserLimits, LLTokenizer, TokenizerWrapper

LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
"""An object whose properties come in any order needs more parser items than llguidance expects."""
NO_FORCING = '%llguidance {"no_forcing": true}'
"""Every grammar has this line. Without it, llguidance tokenizes the text that must come next, which
makes a special token of `<|im_end|>` and may normalize accents."""


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[AddedToken] = []


def added_tokens(tokenizer_json: bytes) -> list[AddedToken]:
    return msgspec.json.decode(tokenizer_json, type=_TokenizerFile).added_tokens


def grammar_vocabulary(tokenizer_json: bytes, size: int = 0) -> LLTokenizer:
    """At least `size` tokens. Raises ValueError if the tokenizer does not suit llguidance.

    Its end token is one of our own, since stop tokens differ by request. It is allowed wherever a
    grammar is satisfied.

    llguidance is given only each token's bytes. From the tokenizer's file it would take added
    tokens such as `<table>` or `<tool_call>` for special ones, and keep them out of all text.
    """
    read = LLTokenizer(tokenizer_json.decode(), slices=[])
    tokens = [read.decode_bytes([token]) for token in range(read.vocab_size)]
    # An id that the tokenizer lacks decodes as its number.
    tokens = [b"" if text == b"<[%d]>" % token else text for token, text in enumerate(tokens)]
    end = len(tokens)
    special = [token.id for token in added_tokens(tokenizer_json) if token.special]
    described = SimpleNamespace(
        tokens=[*tokens, b"<|end of grammar|>", *[b""] * (size - end - 1)],
        special_token_ids=[*special, end],
        eos_token_id=end,
        bos_token_id=None,
    )
    return LLTokenizer(TokenizerWrapper(described))
