"""What penalties and biases should do to logits, by transformers and by OpenAI's formula."""

import torch
from transformers import RepetitionPenaltyLogitsProcessor


def processed(logits, prompt, output, fields, stops=()):
    """The logits [vocabulary] after `prompt` and `output`, under a request's `fields`."""
    scores = logits.clone()
    for token, bias in fields.get("logit_bias", {}).items():
        scores[int(token)] += bias
    repetition = RepetitionPenaltyLogitsProcessor(float(fields.get("repetition_penalty", 1)))
    scores = repetition(torch.tensor([prompt + output]), scores[None])[0]
    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(scores))
    scores -= fields.get("frequency_penalty", 0) * counts
    scores -= fields.get("presence_penalty", 0) * (counts > 0)
    if len(output) < fields.get("min_tokens", 0):
        scores[list(stops)] = -torch.inf
    return scores


def shortfalls(model, prompt, output, fields, stops=()):
    """How far below the best processed logit each token of a greedy output is."""
    with torch.inference_mode():
        tokens = torch.tensor([prompt + output[:-1]], device=model.device)
        logits = model(tokens, logits_to_keep=len(output)).logits[0].float().cpu()
    rows = [processed(row, prompt, output[:at], fields, stops) for at, row in enumerate(logits)]
    return torch.stack([row.max() - row[token] for row, token in zip(rows, output, strict=True)])
