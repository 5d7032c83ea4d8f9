"""A large tensor is written a few rows at a time, and ends up as if it were written at once."""

import pytest
import torch

from common.kernels.interface import FP8
from common.loader import parameters
from common.loader.loader import Loader, Shard


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
def test_blocks_add_up_to_the_whole(monkeypatch, stored, quantize):
    tensors = {"a.weight": torch.randn(50, 256).to(stored), "a.weight_scale": torch.rand(50, 2)}
    sizes, put = [], parameters.Slot._put

    def load():
        cpu = torch.device("cpu")
        loader = Loader(tensors, cpu, torch.float32, quantize, Shard(1, 2))
        layers = [
            loader.row_linear("a", 50, 256, False),
            loader.column_linear({"a": 50}, 1, 256, False),
        ]
        dense = [layer.dense(torch.float32) for layer in layers]
        return [*dense, loader.tensor("a.weight", 50, 256)]

    def watched_put(self, place, tensor, scales):
        sizes.append(tensor.numel())
        put(self, place, tensor, scales)

    whole = load()
    monkeypatch.setattr(parameters, "BLOCK_VALUES", 1024)
    monkeypatch.setattr(parameters.Slot, "_put", watched_put)
    assert all(map(torch.equal, whole, load())) and max(sizes) == 1024
