"""Where a model's tensors come from: safetensors files, or a seeded random source."""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.kernels.interface import FP8, FP8_MAX, scales_by_row
from common.kernels.scales import SCALE_GROUP
from common.loader.quantization import scale_shape

Shape = tuple[int, ...]
STORED_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, FP8)
RANDOM_SPREAD = 0.02
RANDOM_SCALE = RANDOM_SPREAD / 64


class StoredWeights(Mapping[str, Tensor]):
    """The tensors of safetensors files.

    Mapped files cost nothing until their bytes are used, but kill the process if a trainer
    truncates them to save again. Without `mapped`, each tensor is read whole.
    """

    def __init__(self, files: list[Path], mapped: bool = True) -> None:
        self._files = {}
        self._last: dict[str, Tensor] = {}
        """Kept because a stack of experts is asked for once for each expert."""
        for path in files:
            try:
                file = safe_open(path, framework="pt", backend="mmap" if mapped else "pread")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or incomplete: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._last:
            self._last = {name: self._files[name].get_tensor(name)}
        return self._last[name]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class RandomWeights:
    """The same in every process with the same kind of device.

    With config.json's `quantization_config`, they are FP8 where such a checkpoint's would be.
    """

    def __init__(self, device: torch.device, quantization: dict[str, Any] | None = None) -> None:
        self._device, self._quantization = device, quantization or {}

    def __contains__(self, name: str) -> bool:
        """Only FP8 weights count as stored, since the loader asks those for their format."""
        return scale_shape(self._quantization, name, (1, 1)) is not None

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        tensor = tensor.normal_(float("norm" in name), RANDOM_SPREAD, generator=generator)[part]
        if name not in self:
            return tensor
        return (tensor / RANDOM_SCALE).clamp(-FP8_MAX, FP8_MAX).to(FP8)

    def scales(self, name: str, shape: Shape) -> Tensor:
        size = scale_shape(self._quantization, name, shape)
        assert size, "only FP8 weights have scales"
        return _spread_scales(f"{name}_scale", torch.full(size, RANDOM_SCALE), shape)


Weights = Mapping[str, Tensor] | RandomWeights


def read_tensor(weights: Weights, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
    """A part of the tensor, which must have `shape`, in the type that it is stored in."""
    if isinstance(weights, RandomWeights):
        return weights.read(name, shape, part)
    if (tensor := weights.get(name)) is None:
        raise ValueError(f"the checkpoint has no tensor {name}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {[*tensor.shape]}; config.json implies {shape}")
    if tensor.dtype not in STORED_TYPES:
        raise ValueError(f"{name} is stored as {tensor.dtype}: use 16-bit or FP8 (e4m3fn)")
    return tensor[part]


def read_scales(weights: Weights, name: str, shape: Shape) -> Tensor:
    """An FP8 weight's scales, as `Linear.scale`."""
    if isinstance(weights, RandomWeights):
        return weights.scales(name, shape)
    for scale in f"{name}_scale", f"{name}_scale_inv":
        if scale in weights:
            return _spread_scales(scale, weights[scale], shape)
    raise ValueError(f"{name} is stored as FP8 without a scale")


def _spread_scales(name: str, scale: Tensor, shape: Shape) -> Tensor:
    if not scale.is_floating_point():
        raise ValueError(f"{name} is stored as {scale.dtype}, and scales must be floats")
    scale, (outputs, inputs) = scale.float(), shape
    if scale.numel() in (1, outputs) and scale.shape[1:] in ((), (1,)):
        return scale.reshape(-1, 1).expand(outputs, 1)
    heights = outputs, -(-outputs // SCALE_GROUP)
    if scale.shape[1:] == (inputs / SCALE_GROUP,) and len(scale) in heights:
        return scale if inputs > SCALE_GROUP else scales_by_row(scale, outputs)
    raise ValueError(
        f"{name} has shape {tuple(scale.shape)}: FP8 scales must be for the tensor, for "
        f"each output, or for whole groups of {SCALE_GROUP} inputs in 1 or {SCALE_GROUP} rows"
    )
