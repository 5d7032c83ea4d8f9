"""Judges a stream token by token, by feeding it to transformers in float32."""

import math

import numpy as np

from common.kernels.noise import gumbel, noise_keys


def shortfall(reference, request, tokens):
    """The most by which one of the tokens scores below the best at its position. 0 is exact.

    A score is a logprob, plus the noise that the request's seed gives that token and position.
    Each token is judged given those before it, so one near tie does not condemn all that follow.
    """
    if len(tokens) != request.max_tokens:
        return math.inf
    scores = reference.logprobs(list(request.prompt), list(tokens)).numpy()
    if request.seed is not None:
        positions = range(len(request.prompt), len(request.prompt) + len(tokens))
        keys = noise_keys([request.seed] * len(tokens), list(positions))
        scores = scores + np.stack([gumbel(key, scores.shape[1]) for key in keys])
    return float((scores.max(axis=1) - scores[range(len(tokens)), tokens]).max())
