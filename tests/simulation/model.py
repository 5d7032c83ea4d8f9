"""A model whose next token is a hash of the KV cache, so that any wrong cell changes it.

A pool is a list of numbers, page-major like the real one, with one cell for a token in a layer.
"""

from common.wire.messages import Logprobs

LAYERS = 3
VOCABULARY = 1 << 20
END_TOKEN = 0
GARBAGE = -7


def cell(token, position, layer):
    return (token * 4096 + position) * LAYERS + layer


def candidates(cache, seed):
    """The right token, and the runner-up that rounding may give in its place.

    `cache` has the cells of one layer after another.
    """
    digest = hash((seed, *cache))
    token = (digest >> 8) % VOCABULARY
    return END_TOKEN if digest % 19 == 0 else token, token ^ 1


def continuations(tokens, seed):
    """The candidates after each prefix of `tokens`, as a function of the prefix's length."""
    layers = [[cell(t, at, layer) for at, t in enumerate(tokens)] for layer in range(LAYERS)]
    return lambda length: candidates([c for layer in layers for c in layer[:length]], seed)


def logprobs_of(token):
    return Logprobs(-float(token), [token], [-float(token)])
