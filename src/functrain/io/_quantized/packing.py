"""What the writer and the reader of folders ask of a quantized format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from typing import Any, Literal, Self

from torch import Tensor
from torch.nn.functional import pad

from functrain import axes
from functrain.axes import Axes
from functrain.io._layouts import HFModel, Writer
from functrain.models._decoder.families._family import Stored
from functrain.tree import Params

SHIFTED_GROUPS = "its layers differ in their heads, and padding those would shift the groups of a scale"


class Packing(ABC):
    """A packing gives the tensors and the config of a rounded model's folder, with codes in place of its matrices."""

    hf: HFModel
    """This is the model to store. Its MLPs may be padded further than they were."""
    writer: Writer
    stored: list[Stored]
    obstacle: str
    """If the format cannot hold the model exactly, this says why."""
    framework = "pt"
    """The weights' files name this as their format."""

    @abstractmethod
    def tensors(self, stored: Stored) -> Params:
        """Return the tensors that stand for one of those that are `stored`, in the file."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Return the content of `config.json`."""

    @abstractmethod
    def saved_bytes(self, item_bytes: int) -> int:
        """Return how much smaller the weights' files are than the plain model's, with `item_bytes` for each weight."""

    @property
    @abstractmethod
    def scales_in_weights(self) -> set[str]:
        """These leaves of quantizers are read back from the weights' files, so they need no side file."""


class PlainWeights(Mapping[str, Tensor]):
    """This maps Hugging Face's names to a folder's weights. Each is dequantized when it is asked for."""

    part: Literal["scales", "offsets"] | None = None

    def spread(self, part: Literal["scales", "offsets"]) -> Self:
        """Return these weights with each entry of a matrix on a `Grid` replaced by its scale, or by its offset.

        They have the shapes of the weights, so any layout's reader takes them to the model's matrices.
        """
        weights = copy(self)
        weights.part = part
        return weights

    def methods(self, name: str) -> tuple[str, ...]:
        """Return the values of `quant_method` that store a weight as this one is. A plain weight has none."""
        return ()


def has_padded_heads(hf: HFModel) -> bool:
    return any(axis.startswith("group.") for axis in hf.widths)


def padded_scales(hf: HFModel, part: str, scales: Tensor, groups: int) -> Tensor:
    """Return the scales of the leaf `part` as (rows, groups), padded with zeros as `hf` has padded that matrix."""
    if len(scales) != len(hf.params[part]):
        row_axes = " ".join(hf.model.axes.dims[part][0])
        size_of = axes.sizes(hf.model.axes, hf.params)
        layout = Axes({part: f"({row_axes}) groups"}, size_of | hf.widths)
        scales = axes.pad(layout, {part: scales}, size_of)[part]
    return pad(scales, (0, groups - scales.shape[1]))
