"""Pictures on a GPU. Rows with multimodal RoPE share the graphs of those without."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.cluster import Cluster
from tests.support.vision import (
    ID,
    VisionReference,
    ask,
    image_part,
    picture,
    saved,
    tiny_vision_model,
    user,
)

pytestmark = pytest.mark.gpu
TOKENS = 40


@pytest.mark.parametrize(
    "name", ["idefics3", "qwen3-vl", "qwen3-vl-moe", "qwen3.5", "glm4v", "gemma3"]
)
def test_logprobs_are_as_close_to_float32_as_transformers_own(name):
    folder = tiny_vision_model(name)
    parts = [image_part(saved(picture(30 + 9 * seed, 100 - 7 * seed, seed))) for seed in range(8)]
    chats = [[user("Look. " * 9 * at, *parts[at : at + 2], "Well?")] for at in range(8)]
    chats.append([user("Look. " * 72)])
    # transformers would take a placeholder in the answer for a picture's.
    fields = {"logprobs": True, "logit_bias": dict.fromkeys(ID.values(), -100)}
    flags = {"device": "cuda", "transport": "ipc", "kv_tokens": 8192, "chunk_tokens": 100}
    with (
        Cluster(folder, max_model_len=2048, **flags).start() as cluster,
        ThreadPoolExecutor(9) as p,
    ):
        answers = list(p.map(lambda chat: ask(cluster, chat, TOKENS, **fields), chats))

    exact, rounded, errors = VisionReference(folder), VisionReference(folder, "bfloat16"), []
    for chat, answer in zip(chats, answers, strict=True):
        assert answer.usage.prompt_tokens == exact.inputs(chat)["input_ids"].shape[1]
        tokens, logprobs = answer.choices[0].token_ids, answer.choices[0].logprobs.content
        right, theirs = (
            each.scores(chat, tokens)[range(TOKENS), tokens] for each in (exact, rounded)
        )
        ours = torch.tensor([each.logprob for each in logprobs])
        errors.append((torch.stack([ours, theirs]) - right).abs())
    ours, theirs = torch.cat(errors, dim=1).mean(dim=1).tolist()
    assert ours < 1.5 * theirs
