"""Published tokenizers whose files, or transformers' reading of them, would give other tokens."""

import json

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from router.text.budget import Budget
from router.text.chat import Chat
from router.text.model import TextModel
from router.text.words import LLAMA3, QWEN2, QWEN3_5, TEKKEN
from tests.e2e.router.vocabularies import END, SPECIAL_TOKENS, START, byte_fallback, model_files
from tests.unit.router.text.outputs import HELLO

TEXT = "getUserName नमस्ते 2027 years"


def split_by(words, *special):
    """Byte-level, with a token for each of TEXT's words as each pattern finds them."""
    tokenizer = Tokenizer(models.BPE())
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = plain, decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel()
    trainer = BpeTrainer(special_tokens=[*SPECIAL_TOKENS, *special], show_progress=False)
    trainer.initial_alphabet = pre_tokenizers.ByteLevel.alphabet()
    splits = {w: pre_tokenizers.Split(Regex(w), "isolated") for w in (QWEN3_5, TEKKEN, words)}
    found = [word for split in splits.values() for word, _ in split.pre_tokenize_str(TEXT)]
    tokenizer.train_from_iterator(found, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splits[words], plain])
    return tokenizer


def load(tokenizer, model_type, tokenizer_class, version="4.46.3", **settings):
    files = model_files(tokenizer)
    config = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": tokenizer_class}
    files["tokenizer_config.json"] = json.dumps(config | settings).encode()
    model = {"model_type": model_type, "transformers_version": version}
    return TextModel.load(files | {"config.json": json.dumps(model).encode()})


@pytest.mark.parametrize("version", ["4.50.0", "5.2.0"])
def test_tekkens_vocabulary_is_split_into_tekkens_words(version):
    published = split_by(LLAMA3, "<SPECIAL_999>")
    text = load(published, "mistral3", "LlamaTokenizerFast", version)
    words = [published.decode([token]) for token in text.encoder.encode(TEXT, False, Budget())]
    assert words == ["get", "User", "Name", " नमस्ते", " ", *"2027", " years"]


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "words"),
    [
        pytest.param("mistral", "LlamaTokenizerFast", LLAMA3, id="another vocabulary"),
        pytest.param("llama", "LlamaTokenizerFast", LLAMA3, id="R1-Distill-Llama"),
        pytest.param("qwen2", "LlamaTokenizerFast", LLAMA3, id="qwen2 with another pattern"),
        pytest.param("qwen3", "LlamaTokenizerFast", LLAMA3, id="R1-0528-Qwen3"),
        pytest.param("qwen3", "Qwen2Tokenizer", QWEN2, id="Qwen3"),
        pytest.param("qwen3_5", "Qwen2Tokenizer", QWEN3_5, id="Qwen3.5"),
    ],
)
def test_a_byte_level_file_splits_by_its_own_pattern(model_type, tokenizer_class, words):
    tokenizer = split_by(words)
    text = load(tokenizer, model_type, tokenizer_class)
    assert text.encoder.encode(TEXT, True, Budget()) == tokenizer.encode(TEXT).ids


def test_a_copy_of_qwen3_5_with_qwen2s_pattern_keeps_marks_in_their_words():
    saved = split_by(QWEN2)
    text = load(saved, "qwen3_5_moe", "Qwen2Tokenizer")
    words = [saved.decode([token]) for token in text.encoder.encode(TEXT, False, Budget())]
    assert words == ["getUserName", " नमस्ते", " ", *"2027", " years"]


def test_llama_2_puts_a_space_before_each_text_even_after_a_start_token():
    tokenizer = byte_fallback()
    text = load(tokenizer, "llama", "LlamaTokenizer", legacy=False, model_max_length=float("inf"))
    for prompt, tokens in (" on", ["▁", "▁on"]), ("<s>on", ["<s>", "▁on"]):
        assert [*map(tokenizer.id_to_token, text.encoder.encode(prompt, False, Budget()))] == tokens


@pytest.mark.parametrize(
    ("generation", "ends"),
    [(None, (END, 7)), ({"top_k": 50.0}, (END, 7)), ({"eos_token_id": [8, 9]}, (END, 8, 9))],
)
def test_the_text_models_end_token_counts_if_no_other_is_named(generation, ends):
    files = model_files(byte_fallback(), **generation or {})
    files["config.json"] = b'{"model_type": "qwen3_5", "text_config": {"eos_token_id": 7}}'
    if not generation:
        del files["generation_config.json"]
    assert TextModel.load(files).defaults.stop_token_ids == ends


@pytest.mark.parametrize(
    "entry",
    [
        b'"time_step_limit": [0.0, Infinity]',
        b'"top_k": [2, 2]',
        b'"text_config": {"model_type": null, "eos_token_id": -1}',
    ],
)
def test_a_models_config_may_hold_what_generation_cannot_use(entry):
    files = model_files(byte_fallback())
    files |= {"config.json": b"{%s}" % entry, "generation_config.json": b"{}"}
    assert TextModel.load(files).defaults.stop_token_ids == (END,)


def test_llama_2s_special_tokens_need_no_space_although_old_files_normalize_them():
    tokenizer = byte_fallback()
    tokenizer.add_special_tokens([AddedToken(each, normalized=True) for each in ("<s>", "</s>")])
    assert END not in tokenizer.encode("<s>on</s>").ids
    encoder = load(tokenizer, "llama", "LlamaTokenizer").encoder
    on = tokenizer.token_to_id("▁on")
    assert encoder.encode("<s> on</s><s> on</s>", False, Budget()) == [START, on, END] * 2


def test_yi_puts_no_space_before_a_text_because_its_config_says_so():
    tokenizer = byte_fallback()
    text = load(tokenizer, "llama", "LlamaTokenizer", legacy=True, add_prefix_space=False)
    tokens = map(tokenizer.id_to_token, text.encoder.encode("on</s>on on", False, Budget()))
    assert "".join(tokens) == "on</s>on▁on"


def test_llamas_start_and_end_tokens_need_not_be_named():
    files = model_files(byte_fallback())
    files["tokenizer_config.json"] = b'{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    text = TextModel.load(files | {"config.json": b"{}", "generation_config.json": b"{}"})
    assert text.defaults.stop_token_ids == (END,)
    assert text.encoder.with_special_tokens([7]) == [START, 7]


def test_deepseeks_prompts_have_one_start_token_although_only_its_config_asks_for_it():
    tokenizer = split_by(LLAMA3)
    text = load(tokenizer, "deepseek_v3", "LlamaTokenizerFast", add_bos_token=True)
    assert text.encoder.encode(TEXT, True, Budget()) == [START, *tokenizer.encode(TEXT).ids]
    assert text.encoder.encode(TEXT, False, Budget()) == tokenizer.encode(TEXT).ids
    assert text.chats.plan(Chat(HELLO)).tokens(Budget()).count(START) == 1


@pytest.mark.parametrize(
    ("tokenizer_class", "settings", "starts"),
    [
        ("LlamaTokenizer", {"add_bos_token": False}, False),
        ("LlamaTokenizer", {"add_bos_token": True, "add_eos_token": True}, True),
        ("LlamaTokenizer", {}, True),
        ("PreTrainedTokenizerFast", {"add_bos_token": False}, True),
    ],
)
def test_only_llamas_config_overrides_the_files_start_token(tokenizer_class, settings, starts):
    tokenizer = byte_fallback()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    encoder = load(tokenizer, "llama", tokenizer_class, **settings).encoder
    assert encoder.with_special_tokens([7]) == [START] * starts + [7]
