"""Turns tokens into text one at a time, with one dictionary look-up for each."""

import codecs
import re
from collections.abc import Collection

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"
_LONGEST_PARTIAL = 3
"""An unfinished character has at most this many bytes, and so this many tokens."""
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)
}
"""Byte-level BPE writes a printable byte as itself, and the others from U+0100 on."""


class Pieces(dict[int, str | bytes]):
    """What each token adds to a text, worked out on first use.

    A piece is bytes if it is not whole characters. Special tokens add nothing, except for the
    `markers` that a parser needs, and neither do the ids with which a model pads its vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        # Decoders treat a text's first token specially, so pieces are decoded after this one.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids[:1]
        self._anchor_length = len(tokenizer.decode(self._anchor, skip_special_tokens=False))
        added = tokenizer.get_added_tokens_decoder()
        self.special_texts = frozenset(entry.content for entry in added.values() if entry.special)
        self._special = {token: entry.content for token, entry in added.items() if entry.special}
        self._markers = {token: e.content for token, e in added.items() if e.content in markers}
        self._names: dict[int, str] = {}
        self._variants = {frozenset(markers): self}
        self.update(self._markers)

    def __missing__(self, token: int) -> str | bytes:
        piece = self[token] = "" if token in self._special else self._decode(token)
        return piece

    def showing(self, markers: frozenset[str]) -> "Pieces":
        """The same pieces, but with the text of these special tokens."""
        if markers not in self._variants:
            self._variants[markers] = Pieces(self._tokenizer, markers)
        return self._variants[markers]

    def skipping_only(self, texts: frozenset[str]) -> "Pieces":
        """The same pieces, but with the text of every other special token."""
        others = self.special_texts - texts
        return self.showing(others.union(self._markers.values())) if others else self

    def skipped(self, token: int) -> str:
        """The token's text if it is a special one that is left out of the output."""
        return "" if self[token] else self._special.get(token, "")

    def opening(self, token: int) -> str | bytes:
        """The piece at the start of a text, where some tokenizers drop a space."""
        piece = self[token]
        if token in self._markers or not (piece and isinstance(piece, str)):
            return piece
        return self._tokenizer.decode([token])

    def raw(self, token: int) -> bytes:
        """The token's own bytes, even if it is special."""
        piece = self._decode(token) if token in self._special else self[token]
        return piece if isinstance(piece, bytes) else piece.encode()

    def name(self, token: int) -> str:
        """What logprobs call the token. As at OpenAI, part of a character is given as bytes."""
        if token not in self._names:
            raw = self.raw(token)
            try:
                self._names[token] = raw.decode()
            except UnicodeDecodeError:
                self._names[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return self._names[token]

    def _decode(self, token: int) -> str | bytes:
        text = self._tokenizer.decode([*self._anchor, token], skip_special_tokens=False)
        if _REPLACEMENT in text:
            name = self._tokenizer.id_to_token(token) or ""
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if name and all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text[self._anchor_length :]


class Detokenizer:
    """One sequence's text. A character is held until it is whole, and dropped if it never is."""

    __slots__ = ("_inherited", "_opening", "_partial", "pieces")

    def __init__(self, pieces: Pieces, continues_prompt: bool) -> None:
        self.pieces = pieces
        self._opening = not continues_prompt
        self._partial = b""
        self._inherited = False

    def follow(self, prompt: list[int]) -> None:
        """Take over the character that a prompt of ids may have left unfinished."""
        for token in prompt[-_LONGEST_PARTIAL:]:
            self.push(token)
        self._inherited = bool(self._partial)

    def push(self, token: int) -> str:
        piece = self.pieces[token]
        if self._opening and piece:
            self._opening = False
            piece = self.pieces.opening(token)
        if isinstance(piece, str):
            if not self._partial:
                return piece
            piece = piece.encode()
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if self._inherited and text:  # The prompt's broken character is no part of the output.
            self._inherited = False
            return text.removeprefix(_REPLACEMENT)
        return text
