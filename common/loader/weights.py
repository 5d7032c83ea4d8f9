"""Where a model's tensors come from: safetensors files, or a seeded random source."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.kernels.interface import FP8, FP8_MAX
from common.loader.quant.base import Matrix, WeightFormat
from common.loader.quant.stored import Shape

RANDOM_SPREAD = 0.02
RANDOM_CODE_SPREADS = {"fp8": 64, "int4": 3, "int8": 40, "e2m1": 3}
KEPT_TENSORS = 3


class StoredWeights(Mapping[str, Tensor]):
    """The tensors of safetensors files.

    Mapped files cost nothing until their bytes are used, but kill the process if a trainer
    truncates them to save again. Without `mapped`, each tensor is read whole.
    """

    def __init__(self, files: list[Path], mapped: bool = True) -> None:
        self._files = {}
        self._last: dict[str, Tensor] = {}
        """Kept because a stack of experts and its scales are asked for once for each expert."""
        for path in files:
            try:
                file = safe_open(path, framework="pt", backend="mmap" if mapped else "pread")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or incomplete: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._last:
            kept = [*self._last.items()][1 - KEPT_TENSORS :]
            self._last = dict([*kept, (name, self._files[name].get_tensor(name))])
        return self._last[name]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class RandomWeights:
    """The same in every process with the same kind of device, in any format."""

    def __init__(self, device: torch.device, scale_type: torch.dtype = torch.float32) -> None:
        self._device, self._scale_type = device, scale_type

    def __contains__(self, name: object) -> bool:
        """No file has it."""
        return False

    def open(
        self, name: str, shape: Shape, format: WeightFormat
    ) -> Callable[[slice, slice], Matrix]:
        """Makes the whole tensor, so that ranks agree, and returns what takes parts of it."""
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        whole = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        whole.normal_(float("norm" in name), RANDOM_SPREAD, generator=generator)

        def read(rows: slice, columns: slice) -> Matrix:
            part = whole[(rows, columns)[: len(shape)]]
            return Matrix(part) if format.codes == "float" else self._coded(part, shape[1], format)

        return read

    def _coded(self, part: Tensor, inputs: int, format: WeightFormat) -> Matrix:
        step, middle = RANDOM_SPREAD / RANDOM_CODE_SPREADS[format.codes], 1 << format.bits - 1
        groups = -(-inputs // (format.group or inputs))
        scale = part.new_full((len(part), groups), step, dtype=self._scale_type)
        if not format.packed:
            return Matrix((part / step).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale.float())
        codes = (part / step).round().clamp(1 - middle, middle - 1)
        if format.codes == "e2m1":  # Its small codes are half a unit apart, and its sign is a bit.
            codes, scale = codes.abs() + middle * (codes < 0), 2 * scale
        else:
            codes += middle
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        return Matrix(
            codes.byte(),
            scale,
            torch.full_like(scale, middle, dtype=torch.uint8) if format.zeros else None,
            scale.new_ones(len(part), 1, dtype=torch.float32) if format.row_scale else None,
            shuffled // format.group if format.reordered else None,
        )


Weights = Mapping[str, Tensor] | RandomWeights
