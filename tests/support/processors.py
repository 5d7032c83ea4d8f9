"""Logits processors for workers under test."""

import torch


def count_up(by=1):
    """Allows only the token that is `by` above the last one."""

    def process(prompt, output, logits):
        only = torch.full_like(logits, -torch.inf)
        only[(output or prompt)[-1] + by] = 0
        return only

    return process


def break_after(tokens, how):
    def process(prompt, output, logits):
        if len(output) < tokens:
            return logits
        if how == "raise":
            raise RuntimeError("as asked")
        return {"nan": logits * torch.nan, "empty": logits - torch.inf, "none": None}[how]

    return process


def prefer(tokens):
    """Like a model that wants to write these tokens, and does wherever a grammar lets it."""

    def process(prompt, output, logits):
        if len(output) < len(tokens):
            logits[tokens[len(output)]] += 1000
        return logits

    return process


FLAGS = [f"{name}={__name__}:{name}" for name in ("count_up", "break_after", "prefer")]
