"""Small tokenizers of the three families, and a model's files around one of them."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

SPECIAL_TOKENS = ["<s>", "</s>", "<|turn|>"]
START, END, TURN = range(3)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = ["one two three four five six, user assistant system: café 日本語 日曜 🙂🙃"] * 4


def byte_level():
    """Like Llama 3's and Qwen's. Some of its tokens end or begin inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    trainer = BpeTrainer(
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def byte_fallback():
    """Like Llama 2's and Mistral's: a text gains a space, and rare characters become bytes."""
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁aeinotw日"]
    merges = [("▁", "o"), ("▁o", "n"), ("▁", "t"), ("▁", "▁"), ("▁", "a")]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def word_level():
    """What stands in for a tokenizer beside dummy weights: id 7 is the word `w7`."""
    vocabulary = {"<s>": START, "</s>": END} | {f"▁w{i}": i for i in range(2, 500)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="▁w2"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def model_files(tokenizer, template=TEMPLATE, **generation_config):
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template,
    }
    return {
        "config.json": json.dumps({"model_type": "llama"}).encode(),
        "generation_config.json": json.dumps(generation_config).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }
