"""How far a cluster's answers are from transformers' in float32, beside its own bfloat16 error."""

import shutil
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from tests.gpu.test_kernels import rounded
from tests.support.checkpoints import quantize, save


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


def in_fp8_blocks(source, parent):
    """A checkpoint in FP8 blocks, and one in float32 with the weights that it stands for."""
    stored, meant = quantize(source, (128, 128), "_scale_inv", ("_proj.weight", "_with_mqa.weight"))
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = save(parent / "fp8", source, stored, quantization_config=config)
    for path in source.iterdir():
        if not path.name.startswith(("model", "config")):
            shutil.copy(path, folder)
    return folder, save(parent / "meant", source, meant)


def measure(folder, prompts, outputs, fp8=False):
    """With `fp8`, transformers in bfloat16 also rounds its layers' inputs to FP8."""
    exact = _logprobs(folder, torch.float32, prompts, outputs)
    with _Fp8Inputs() if fp8 else nullcontext():
        coarse = _logprobs(folder, torch.bfloat16, prompts, outputs, eager_experts=fp8)
    tokens = torch.tensor([token for output in outputs for token in output.tokens])[:, None]
    claimed = torch.tensor([logprob for output in outputs for logprob in output.logprobs])
    truth = exact.gather(1, tokens)[:, 0]
    return Errors(
        (claimed - truth).abs(),
        (coarse.gather(1, tokens)[:, 0] - truth).abs(),
        exact.amax(1) - truth,
    )


class _Fp8Inputs(torch.overrides.TorchFunctionMode):
    """All linear layers but the head and, in the tiny models, the experts' routers."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            x, weight, *rest = args
            if len(weight) > 8 and not hasattr(weight, "is_head"):
                args = rounded(x.flatten(0, -2)).to(x.dtype).view_as(x), weight, *rest
        return function(*args, **kwargs or {})


@torch.inference_mode()
def _logprobs(folder, dtype, prompts, outputs, eager_experts=False):
    options = {"experts_implementation": "eager"} if eager_experts else {}
    model, rows = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).cuda(), []
    model.lm_head.weight.is_head = True
    # cuDNN's attention plans anew for every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = torch.tensor([prompt + output.tokens[:-1]], device="cuda")
        logits = model(tokens, logits_to_keep=len(output.tokens)).logits[0]
        rows.append(logits.float().log_softmax(1).cpu())
    return torch.cat(rows)
