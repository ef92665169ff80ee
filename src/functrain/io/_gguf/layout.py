"""A layout describes a GGUF file: its metadata, and which of a model's numbers each of its tensors holds.

The decoder has a layout, so has each family with a table, and so has a file that llama.cpp's converter wrote.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.io._gguf.header import StoredTensor
from functrain.models import Model
from functrain.tree import Params


class Conversion(NamedTuple):
    """Where the model has x, the file has `factor * x + shift`, or if it is `exponential` `factor * exp(x) + shift`."""

    factor: float | tuple[float, ...] = 1.0
    """A tuple has a factor for each row."""
    shift: float = 0.0
    exponential: bool = False

    def apply(self, x: Tensor) -> Tensor:
        x = x.exp() if self.exponential else x
        x = x if self.factor == 1 else x * self._factor_for(x)
        return x + self.shift if self.shift else x

    def undo(self, y: Tensor) -> Tensor:
        y = y - self.shift if self.shift else y
        y = y if self.factor == 1 else y / self._factor_for(y)
        return y.log() if self.exponential else y

    def _factor_for(self, rows: Tensor) -> float | Tensor:
        if isinstance(self.factor, tuple):
            return rows.new_tensor(self.factor).view(-1, *[1] * (rows.ndim - 1))
        return self.factor

    @property
    def keeps_grid(self) -> bool:
        """This tells whether it turns quantized weights into quantized weights, as only a power of two does."""
        is_power_of_two = not isinstance(self.factor, tuple) and math.frexp(self.factor)[0] == 0.5
        return is_power_of_two and not self.exponential and not self.shift


class Entry(NamedTuple):
    """An entry is one tensor of the file, before its type is chosen.

    To make it, stack the `leaves` along their first dimension, take the `rows` and `columns`, apply the `conversion`,
    and give the result the `shape`.
    """

    name: str
    shape: tuple[int, ...]
    """It is in PyTorch's order, which is the reverse of the file's."""
    leaves: tuple[str, ...] = ()
    rows: Tensor | None = None
    """These are places in the stack, in the file's order, or -1 for a row of zeros. None is all rows in order."""
    columns: tuple[int, ...] = ()
    """The file's column i is the leaves' column `columns[i]`. If this is empty, the columns keep their order."""
    conversion: Conversion = Conversion()
    transposed: bool = False
    """If true, the last two dimensions are swapped at the very end, which gives the `shape`."""
    is_f32: bool = True
    """If true, it is always stored in F32. If not, it has its matrices' type, or else the file's float type."""
    data: StoredTensor | None = None
    """An entry with no leaves has this, which is written as it is."""

    def size(self, type: str) -> int:
        """Return its bytes in the file, with the padding that follows it."""
        return gguf.GGUFWriter.ggml_pad(self.byte_count(type), gguf.GGUF_DEFAULT_ALIGNMENT)

    def byte_count(self, type: str) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type.upper()]]
        return math.prod(self.shape) // block_weights * block_bytes

    def unquantized_type(self, float_type: str) -> str:
        """Return its type if it is not quantized, in a file whose float type is this."""
        if self.data:
            return self.data.type_name
        return "f32" if self.is_f32 else float_type

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(leaf.removesuffix(".weight") for leaf in self.leaves)

    def stacked(self, parts: Sequence[Tensor]) -> Tensor:
        """Return its `rows` of these tensors, each of which has the rows of one of the leaves."""
        whole = [parallel.whole(part).detach() for part in parts]
        stack: Tensor = torch.cat(whole) if len(whole) > 1 else whole[0]
        if self.rows is None:
            return stack
        rows = self.rows.to(stack.device)
        return stack[rows].masked_fill_((rows < 0).view(-1, *[1] * (stack.ndim - 1)), 0)

    def values(self, params: Params) -> Tensor:
        """Return the tensor in fp32."""
        values = self.stacked([params[leaf] for leaf in self.leaves]).float()
        values = self.conversion.apply(values[:, list(self.columns)] if self.columns else values)
        if self.transposed:
            return values.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT
        return values.reshape(self.shape)

    def rows_from(self, values: Tensor, row_shape: Sequence[int]) -> Tensor:
        """Undo `values` as far as its `rows` of the stack, each of which has `row_shape`."""
        rows = (values.mT if self.transposed else values).reshape(-1, *row_shape)
        if self.columns:
            rows = rows[:, torch.tensor(self.columns).argsort().tolist()]
        return self.conversion.undo(rows)


def constant(name: str, values: Tensor) -> Entry:
    """Return an entry in F32 whose values come from none of the model's leaves."""
    shape = tuple(values.shape)
    data = values.float().contiguous().view(torch.uint8).numpy()
    return Entry(name, shape, data=StoredTensor(gguf.GGMLQuantizationType.F32, shape, data))


class Layout(NamedTuple):
    architecture: str
    entries: Sequence[Entry]
    """They are in the file's order."""
    fields: Mapping[str, gguf.GGUFValue]
    """This is the metadata by its full keys, apart from what depends on the tensors' types.

    If it has no `general.name`, the writer adds a name, the licence and the sampling settings from the bundle. If it
    has no `tokenizer.ggml.model`, the writer adds the bundle's tokenizer.
    """


def quantizable(entries: Iterable[Entry], model: Model, params: Params) -> dict[str, list[Entry]]:
    """Return each matrix that the file can hold in a quantized type, with the entries that have its rows.

    Its entries must hold whole rows of such matrices, and all in the same order of columns.
    """
    entries_of = defaultdict(list)
    for entry in entries:
        for module in entry.modules:
            entries_of[module].append(entry)

    def holds_rows(entry: Entry, matrix: str) -> bool:
        has_width = len(entry.shape) > 1 and entry.shape[-1] == params[f"{matrix}.weight"].shape[-1]
        is_plain = not entry.is_f32 and not entry.transposed and entry.conversion.keeps_grid
        return has_width and is_plain and entry.columns == entries_of[matrix][0].columns

    overlayable = set(model.overlayable)
    matrices = {
        name: of_matrix
        for name, of_matrix in entries_of.items()
        if name in overlayable and all(holds_rows(entry, name) for entry in of_matrix)
    }
    # A matrix cannot be quantized if it shares a tensor with one that cannot.
    while unfit := [
        name for name, of_matrix in matrices.items() if any(set(entry.modules) - matrices.keys() for entry in of_matrix)
    ]:
        matrices = {name: of_matrix for name, of_matrix in matrices.items() if name not in unfit}
    return matrices


def require_all_held(layout: Layout, model: Model, params: Params) -> None:
    """Raise unless the entries fit these params, and have every row of them. Spare rows of a table may be left out."""
    held = {name: torch.zeros(_height(params[name]), dtype=torch.bool) for name in model.plain_leaves(params)}
    for entry in layout.entries:
        if entry.data:
            continue
        if not fits(entry, params):
            raise InputError(f"The model does not have the sizes of {entry.name} in its GGUF file.")
        heights = [_height(params[leaf]) for leaf in entry.leaves]
        taken = torch.zeros(sum(heights), dtype=torch.bool)
        taken[slice(None) if entry.rows is None else entry.rows[entry.rows >= 0]] = True
        for leaf, flags in zip(entry.leaves, taken.split(heights), strict=True):
            held[leaf] |= flags
    tables = {f"{name}.weight" for name in model.tables}
    tables |= {leaf for entry in layout.entries if entry.name == "position_embd.weight" for leaf in entry.leaves}
    for name, flags in held.items():
        if not (flags.any() if name in tables else flags.all()) and name not in model.constants:
            raise InputError(f"llama.cpp's {layout.architecture} has no place for this model's {name}.")


def fits(entry: Entry, params: Params) -> bool:
    """Tell whether the params have the entry's leaves, in shapes from which it can be made."""
    if not entry.leaves or not all(leaf in params for leaf in entry.leaves):
        return False
    row_shapes = {params[leaf].shape[1:] for leaf in entry.leaves}
    row_shape = min(row_shapes)
    height = sum(_height(params[leaf]) for leaf in entry.leaves)
    rows = torch.arange(height) if entry.rows is None else entry.rows
    has_rows = bool(((rows >= -1) & (rows < height)).all())
    has_columns = not entry.columns or (len(row_shape) > 0 and sorted(entry.columns) == list(range(row_shape[0])))
    has_size = len(rows) * math.prod(row_shape) == math.prod(entry.shape)
    has_factors = not isinstance(entry.conversion.factor, tuple) or len(entry.conversion.factor) == len(rows)
    return len(row_shapes) == 1 and has_factors and has_rows and has_columns and has_size


def _height(leaf: Tensor) -> int:
    return len(leaf) if leaf.ndim else 1
