"""How far a cluster's answers are from transformers' in float32, beside its own bfloat16 error."""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM


@dataclass
class Errors:
    """Of the logprob of each token that the cluster chose, given the tokens before it."""

    ours: torch.Tensor
    bfloat16: torch.Tensor
    regrets: torch.Tensor
    """How much less likely than the best token each was."""

    def assert_within(self, factor):
        """Of the error that transformers itself makes in bfloat16."""
        assert self.ours.mean() < factor * self.bfloat16.mean(), self
        assert self.ours.max() < 1.5 * factor * self.bfloat16.max(), self
        assert self.regrets.max() < 2 * factor * self.bfloat16.max(), self

    def __repr__(self):
        return (
            f"{len(self.ours)} tokens: logprob error mean {self.ours.mean():.4f}, "
            f"max {self.ours.max():.3f} (transformers in bfloat16: {self.bfloat16.mean():.4f}, "
            f"{self.bfloat16.max():.3f}); {(self.regrets == 0).float().mean():.1%} were the best "
            f"token, the worst by {self.regrets.max():.3f} less"
        )


def measure(folder, prompts, outputs):
    exact, rounded = (
        _logprobs(folder, dtype, prompts, outputs) for dtype in (torch.float32, torch.bfloat16)
    )
    tokens = torch.tensor([token for output in outputs for token in output.tokens])[:, None]
    claimed = torch.tensor([logprob for output in outputs for logprob in output.logprobs])
    truth = exact.gather(1, tokens)[:, 0]
    return Errors(
        (claimed - truth).abs(),
        (rounded.gather(1, tokens)[:, 0] - truth).abs(),
        exact.amax(1) - truth,
    )


@torch.inference_mode()
def _logprobs(folder, dtype, prompts, outputs):
    model, rows = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda(), []
    # cuDNN's attention plans anew for every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = torch.tensor([prompt + output.tokens[:-1]], device="cuda")
        logits = model(tokens, logits_to_keep=len(output.tokens)).logits[0]
        rows.append(logits.float().log_softmax(1).cpu())
    return torch.cat(rows)
