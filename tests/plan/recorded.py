"""The H100's figures from docs/performance.md. `python -m tests.plan.recorded` fits them."""

from baton.plan.costs import SHIPPED, Observation, fit, save
from baton.plan.shape import Shape

QWEN3_8B = Shape(36, 4096, 12288, 32, 8, 128, 151_936)

LINEAR_US = {
    1: 16.8 + 11.9 + 63.9 + 33.1,
    16: 20.5 + 14.4 + 70.3 + 36.9,
    64: 21.9 + 15.9 + 74.4 + 39.6,
}
ATTENTION_US = {(1, 256): 6.2, (1, 8192): 21.1, (16, 1150): 31.2, (64, 1150): 102}
SINGLE_GAP, SINGLE_PREFILL, HANDOFF_SECOND_TOKEN, PREFILL_RATE = 5.27e-3, 8.4e-3, 0.220, 42_544
SHARED_CARD_KV_TOKENS = 149_000

HELD_OUT = {"batch": 11_465, "chat": 4_218}
"""Output tokens a second of a colocated worker. Nothing is fitted to these or to their profiles."""


def decode_seconds(rows, length):
    """`single`'s step, plus what the kernel tables add to each of its layers."""
    more = LINEAR_US[rows] - LINEAR_US[1] + ATTENTION_US[rows, length] - ATTENTION_US[1, 256]
    return SINGLE_GAP + QWEN3_8B.layers * more * 1e-6


def fit_recorded():
    observations = [
        *(Observation.of_decode(*step, decode_seconds(*step)) for step in ATTENTION_US),
        Observation.of_prefill(128, SINGLE_PREFILL),
        Observation.of_prefill(4096, 2 * 4096 / PREFILL_RATE, prompts=2),
        Observation.of_prefill(8192, HANDOFF_SECOND_TOKEN - decode_seconds(1, 8192)),
    ]
    # A worker alone on the card has both pools, and the room of the second copy of the weights.
    kv_tokens = 2 * SHARED_CARD_KV_TOKENS + QWEN3_8B.bytes_stored // QWEN3_8B.kv_token_bytes
    source = "the figures recorded in docs/performance.md"
    return fit(
        observations, shape=QWEN3_8B, kv_tokens=kv_tokens, device="H100 80GB HBM3", source=source
    )


if __name__ == "__main__":
    save(fit_recorded(), SHIPPED)
