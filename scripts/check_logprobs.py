"""How far servers' logprobs are from transformers' in float32, on a block-FP8 checkpoint.

    python scripts/check_logprobs.py MODEL_FOLDER URL...

Each server answers the same random prompts greedily, alone and then together. transformers gets the
dequantized weights, which must fit the GPU, and scores each server's own tokens.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

LENGTHS, ANSWER = (128, 3000, *range(100, 500, 25)), 32


def ask(url: str, prompt: list[int]) -> tuple[list[int], list[float]]:
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        body = {"model": http.get("/v1/models").json()["data"][0]["id"], "prompt": prompt}
        body |= {"max_tokens": ANSWER, "ignore_eos": True, "temperature": 0}
        body |= {"logprobs": 0, "return_token_ids": True}
        [choice] = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@torch.inference_mode()
def main(folder: str, *urls: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        device_map="auto",
        experts_implementation="eager",
        quantization_config=FineGrainedFP8Config(dequantize=True),
    ).float()
    prompts = [random.Random(n).choices(range(2, model.config.vocab_size), k=n) for n in LENGTHS]
    for url in urls:
        answers, errors, best = [ask(url, prompt) for prompt in prompts[:2]], [], []
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers += pool.map(ask, [url] * len(prompts), prompts[2:])
        for prompt, (tokens, claimed) in zip(prompts, answers, strict=True):
            inputs = torch.tensor([prompt + tokens[:-1]], device=model.device)
            exact = model(inputs, logits_to_keep=ANSWER).logits[0].log_softmax(1).cpu()
            errors.append((exact[range(ANSWER), tokens] - torch.tensor(claimed)).abs())
            best.append(exact.argmax(1) == torch.tensor(tokens))
        error, share = torch.cat(errors), torch.cat(best).float().mean()
        print(f"{url}: mean error {error.mean():.3f}, largest {error.max():.2f}, {share:.1%} best")


if __name__ == "__main__":
    main(*sys.argv[1:])
