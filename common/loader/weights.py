"""Where a model's tensors come from: safetensors files, memory, or a seeded random source."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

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


class Weights(Protocol):
    def stores(self, name: str) -> bool:
        """Whether a file holds the tensor."""

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        """A part of the tensor, which must have `shape`, in the type that it is stored in."""

    def scales(self, name: str, shape: Shape) -> Tensor:
        """An FP8 weight's scales, as `Linear.scale`."""


class StoredWeights:
    def __init__(self, files: list[Path]) -> None:
        self._files = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or incomplete: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def stores(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor {name}")
        stored = self._files[name].get_slice(name)
        _check_shape(name, stored.get_shape(), shape)
        return _check_type(name, stored[part])

    def scales(self, name: str, shape: Shape) -> Tensor:
        name = _scale_name(self, name)
        return _spread_scales(name, self._files[name].get_tensor(name), shape)


class HeldWeights:
    """Tensors in memory, held to the same rules as those in files."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def stores(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        if name not in self._tensors:
            raise ValueError(f"the checkpoint has no tensor {name}")
        _check_shape(name, list(self._tensors[name].shape), shape)
        return _check_type(name, self._tensors[name][part])

    def scales(self, name: str, shape: Shape) -> Tensor:
        name = _scale_name(self, name)
        return _spread_scales(name, self._tensors[name], shape)


class RandomWeights:
    """The same in every process with the same kind of device.

    With config.json's `quantization_config`, they are FP8 where such a checkpoint's would be.
    """

    def __init__(self, device: torch.device, quantization: dict[str, Any] | None = None) -> None:
        self._device, self._quantization = device, quantization or {}

    def stores(self, name: str) -> bool:
        """Only FP8 weights count as stored, since the loader asks those for their format."""
        return scale_shape(self._quantization, name, (1, 1)) is not None

    def read(self, name: str, shape: Shape, part: tuple[slice, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        tensor = tensor.normal_(float("norm" in name), RANDOM_SPREAD, generator=generator)[part]
        if not self.stores(name):
            return tensor
        return (tensor / RANDOM_SCALE).clamp(-FP8_MAX, FP8_MAX).to(FP8)

    def scales(self, name: str, shape: Shape) -> Tensor:
        size = scale_shape(self._quantization, name, shape)
        assert size, "only FP8 weights have scales"
        return _spread_scales(f"{name}_scale", torch.full(size, RANDOM_SCALE), shape)


def _check_shape(name: str, stored: list[int], shape: Shape) -> None:
    if tuple(stored) != shape:
        raise ValueError(f"{name} has shape {stored}; config.json implies {shape}")


def _check_type(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in STORED_TYPES:
        raise ValueError(f"{name} is stored as {tensor.dtype}: use 16-bit or FP8 (e4m3fn)")
    return tensor


def _scale_name(weights: Weights, name: str) -> str:
    for scale in f"{name}_scale", f"{name}_scale_inv":
        if weights.stores(scale):
            return scale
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
