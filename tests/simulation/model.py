"""A model whose next token is a hash of the KV cache, so that any wrong cell changes it.

A pool is a list of numbers, page-major like the real one, with one cell for a token in a layer.
"""

from common.wire.messages import Logprobs
from decode_node.speculation import HeadProposer

LAYERS = 3
VOCABULARY = 1 << 20
END_TOKEN = 0
GARBAGE = -7


class Violation(AssertionError):
    """The system has broken one of its promises."""


def cell(token, position, layer, before):
    """Like real KV it depends on the tokens before it, through the previous position's cell.

    Unlike real KV it depends on the cache salt too, so that sharing across salts shows.
    """
    return hash((token, position, layer, before)) & (1 << 60) - 1


def origin(salt, weights):
    """What stands before the first position. `weights` is the version, as a number."""
    return len(salt) + 100 * weights


def candidates(cache, seed, weights=0):
    """The right token, and the runner-up that rounding may give in its place.

    `cache` has the cells of one layer after another.
    """
    digest = hash((seed + 1000 * weights, *cache))
    token = (digest >> 8) % VOCABULARY
    return END_TOKEN if digest % 19 == 0 else token, token ^ 1


def continuations(tokens, seed, salt, weights=0):
    """The candidates after each prefix of `tokens`, as a function of the prefix's length."""
    layers = [[] for _ in range(LAYERS)]
    for layer, cells in enumerate(layers):
        for at, token in enumerate(tokens):
            cells.append(cell(token, at, layer, cells[-1] if at else origin(salt, weights)))
    return lambda n: candidates([c for layer in layers for c in layer[:n]], seed, weights)


def logprobs_of(token):
    return Logprobs(-float(token), [token], [-float(token)])


class MostlyRightProposer(HeadProposer):
    cost, memory = 0.0, 4

    def __init__(self, random, worker):
        self._random, self._worker = random, worker

    def draft(self, sequence, most):
        tokens = list(sequence.tokens)
        for _ in range(self._random.randint(0, most)):
            after = continuations(
                tokens, sequence.sampling.seed, sequence.cache_salt, self._worker.weights
            )
            tokens.append(after(len(tokens))[self._random.random() < 0.2])
        return tokens[len(sequence.tokens) :]
