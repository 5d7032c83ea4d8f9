"""What a format is, and which format a checkpoint's configuration gives each layer."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from common.loader.quant.stored import FLOATS, StoredLayer

if TYPE_CHECKING:
    from torch import Tensor

Config = dict[str, Any]
"""config.json's `quantization_config`."""
Codes = Literal["float", "fp8", "int4", "int8", "e2m1"]
SMALLEST_GROUP = 16
EVERY_LAYER = re.compile("")


@dataclass(frozen=True)
class Matrix:
    """Part of a layer, as every format gives it. A weight is (code - zero) * scale * row_scale."""

    values: Tensor
    """[rows, columns]: floats, FP8, or one unsigned code in each uint8."""
    scale: Tensor | None = None
    """[rows, groups], with the groups of all the layer's inputs."""
    zeros: Tensor | None = None
    """uint8 [rows, groups]. Without it, integers count from the middle of their range."""
    row_scale: Tensor | None = None
    """float32 [rows, 1]"""
    group_of: Tensor | None = None
    """On the CPU: the group of each of the layer's inputs, unless groups are runs of neighbours."""


@dataclass(frozen=True)
class Format(ABC):
    """How a checkpoint stores a layer. The fields tell the loader what to allocate for it."""

    codes: Codes
    group: int = 0
    """The inputs that share a scale. 0 means all of them."""
    zeros: bool = False
    reordered: bool = False
    """Whether `Matrix.group_of` may be given."""
    row_scale: bool = False
    block_rows: int = 1
    """The outputs that share their scales."""

    tensors: ClassVar[tuple[str, ...]]
    """The last parts of the names of a layer's tensors, the one with the codes first."""

    def __post_init__(self) -> None:
        if self.group < 0 or self.group % SMALLEST_GROUP:
            raise unsupported(f"groups of {self.group} inputs", f"multiples of {SMALLEST_GROUP}")

    @abstractmethod
    def read(self, layer: StoredLayer) -> Matrix: ...

    @property
    def packed(self) -> bool:
        return self.codes not in ("float", "fp8")

    @property
    def bits(self) -> int:
        """Of a packed code."""
        return 8 if self.codes == "int8" else 4

    @property
    def layout(self) -> tuple[object, ...]:
        """Layers can be fused if this is the same for them."""
        return self.codes, self.group, self.zeros, self.reordered, self.row_scale, self.block_rows

    def __str__(self) -> str:
        share = f"{self.block_rows} x {self.group} weights" if self.group else "row"
        return f"{self.codes} with a scale for every {share}" if self.codes != "float" else "floats"


@dataclass(frozen=True)
class Unquantized(Format):
    tensors = ("weight",)

    def read(self, layer: StoredLayer) -> Matrix:
        return Matrix(layer.part("weight", FLOATS))


UNQUANTIZED = Unquantized("float")


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's formats. It is false if there are none."""

    rules: tuple[tuple[re.Pattern[str], Format], ...] = ()
    """The first that matches a module's name gives its format."""
    ignored: tuple[re.Pattern[str], ...] = ()
    """Modules that the configuration says were left in 16 bits. Only dummy weights go by this,
    since quantizers leave out more than they list, and a checkpoint's own tensors show it."""

    def __bool__(self) -> bool:
        return bool(self.rules)

    @cached_property
    def formats(self) -> set[Format]:
        return {format for _, format in self.rules}

    def format_of(self, names: list[str]) -> Format:
        """Of the module with these spellings, if it is stored quantized."""
        # A single format needs no rule, whose target may be spelled as in another transformers.
        if len(self.formats) == 1:
            return self.rules[0][1]
        matching = (format for pattern, format in self.rules if any(map(pattern.match, names)))
        return next(matching, UNQUANTIZED)

    def quantizes(self, names: list[str]) -> bool:
        def among(patterns: Iterable[re.Pattern[str]]) -> bool:
            return any(pattern.match(name) for pattern in patterns for name in names)

        return among(pattern for pattern, _ in self.rules) and not among(self.ignored)


def pattern_of(module: str) -> re.Pattern[str]:
    """For a regular expression after `re:`, or else a part of a path, in which `*` is any text."""
    if module.startswith("re:"):
        return re.compile(module.removeprefix("re:"))
    return re.compile(rf"(.*\.)?{re.escape(module).replace(re.escape('*'), '.*')}(\.|$)")


def ignored_in(config: Config, *others: str) -> tuple[re.Pattern[str], ...]:
    keys = "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"
    listed = [module for key in keys for module in config.get(key) or ()]
    return tuple(map(pattern_of, [*listed, *others]))


def integer_codes(bits: int) -> Codes:
    if bits not in (4, 8):
        raise unsupported(f"integers of {bits} bits", "4 and 8 bits")
    return "int4" if bits == 4 else "int8"


def unsupported(what: str, instead: str = "") -> ValueError:
    only = f", only {instead}" if instead else ""
    return ValueError(f"checkpoints with {what} are not supported{only}")
