"""The encoder and the detokenizer against plain definitions, on seeded random texts."""

import random

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from router.text.budget import Budget, PromptTooLong
from router.text.detokenizer import Detokenizer, Pieces
from router.text.encoder import MAX_PARTS, MIN_PART_CHARACTERS, Encoder
from tests.e2e.router.vocabularies import END, byte_fallback, byte_level, word_level

FRAGMENTS = [
    "one",
    " two",
    " ",
    "  ",
    "\n",
    "a",
    "é",
    "日",
    "本",
    "𠜎",
    "🙂",
    "👩‍👩‍👧",
    "\0",
    "\ufffd",
]


def pushed(pieces, tokens, continues_prompt=False):
    detokenizer = Detokenizer(pieces, continues_prompt)
    return [detokenizer.push(token) for token in tokens]


@pytest.mark.parametrize("family", [byte_level, byte_fallback])
def test_any_text_comes_back_as_it_was(family):
    tokenizer, rng = family(), random.Random(1)
    pieces = Pieces(tokenizer)
    for _ in range(1000):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12)))
        assert "".join(pushed(pieces, tokenizer.encode(text).ids)) == text


@pytest.mark.parametrize("family", [byte_level, byte_fallback])
def test_a_text_that_is_cut_short_ends_with_a_whole_character(family):
    tokenizer, text = family(), "a𠜎🙂é日本"
    tokens, pieces = tokenizer.encode(text).ids, Pieces(tokenizer)
    cuts = {"".join(pushed(pieces, tokens[:count])) for count in range(len(tokens) + 1)}
    assert {"", "a𠜎", text} <= cuts <= {text[:length] for length in range(len(text) + 1)}


@pytest.mark.parametrize("family", [byte_level, word_level])
def test_any_tokens_give_the_tokenizers_own_text(family):
    tokenizer, rng = family(), random.Random(2)
    pieces, last = Pieces(tokenizer), tokenizer.encode("one").ids[-1]
    for _ in range(1000):
        tokens = [*rng.choices(range(tokenizer.get_vocab_size()), k=rng.randint(1, 12)), last]
        assert "".join(pushed(pieces, tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize(("family", "word"), [(byte_fallback, "on"), (word_level, "w7")])
def test_the_first_space_is_kept_only_after_a_prompt(family, word):
    tokenizer = family()
    tokens, pieces = tokenizer.encode(f"{word} {word}").ids, Pieces(tokenizer)
    assert pushed(pieces, tokens, continues_prompt=True) == [f" {word}", f" {word}"]
    assert pushed(pieces, tokens, continues_prompt=False) == [word, f" {word}"]


def test_special_tokens_and_ids_that_pad_the_vocabulary_add_nothing():
    pieces = Pieces(byte_level())
    assert pushed(pieces, [END, 100_000]) == ["", ""]
    assert pieces.raw(END) == b"</s>"


def like_qwen():
    words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def with_added_tokens_around_spaces():
    tokenizer = byte_level()
    tokenizer.add_tokens(["one two", AddedToken("w7", rstrip=True), AddedToken("a", lstrip=True)])
    both_ends = [("<s>", 0), ("</s>", END)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, both_ends)
    return tokenizer


def with_a_prefix_for_each_text():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.Prepend("!")
    return tokenizer


@pytest.mark.parametrize(
    ("family", "is_cut"),
    [
        (byte_level, True),
        (like_qwen, True),
        (word_level, True),
        (with_added_tokens_around_spaces, True),
        (with_a_prefix_for_each_text, False),
        (byte_fallback, False),
    ],
)
def test_a_long_text_is_cut_only_where_its_tokens_stay_the_same(family, is_cut):
    tokenizer, rng, parts = family(), random.Random(5), []
    encoder, fragments = Encoder(tokenizer), [*FRAGMENTS, *4 * [" one", " two", " w7", "<s>"]]
    for run in range(24):
        text = "".join(rng.choices(fragments, k=run * MIN_PART_CHARACTERS // 6))
        special = bool(run % 2)
        expected = tokenizer.encode(text, add_special_tokens=special).ids
        assert encoder.encode(text, special, Budget()) == expected
        parts.append(len(encoder.parts(text)))
    assert (1 < max(parts) <= MAX_PARTS) if is_cut else max(parts) == 1


def test_only_a_text_that_is_certainly_too_long_is_refused_early():
    encoder, text = Encoder(byte_level()), " assistant" * 20_000
    assert len(encoder.encode(text, False, Budget(20_000))) == 20_000
    with pytest.raises(PromptTooLong):
        encoder.encode(text, False, Budget(19_000))


def stripping():
    tokenizer = byte_level()
    tokenizer.add_tokens([AddedToken("<|user|>", lstrip=True, rstrip=True)])
    return tokenizer


def dropping_spaces():
    tokenizer = byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.mark.parametrize(
    ("family", "run"),
    [(stripping, " "), (dropping_spaces, " "), (word_level, "x"), (word_level, "日")],
)
def test_a_long_run_that_the_tokenizer_swallows_is_not_refused(family, run):
    tokenizer, text = family(), f"one{run * 100_000}<|user|>{run * 100_000}two"
    assert Encoder(tokenizer).encode(text, True, Budget(16)) == tokenizer.encode(text).ids
