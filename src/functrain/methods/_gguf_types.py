"""The types of a GGUF file. Where a size leaves a choice, they are those that add the least KL."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from functrain import parallel, tree
from functrain.errors import InputError
from functrain.io._gguf.architecture import allows_widths_by_layer
from functrain.io._gguf.layout import Entry, Layout, quantizable
from functrain.io._gguf.write import FLOAT_TYPES, description_of, header_bytes, layout_of
from functrain.losses import Batch
from functrain.methods._knapsack import cheapest
from functrain.methods._llama_cpp_types import MIXED_PRECISIONS, llama_cpps_types
from functrain.methods._types import ChosenTypes, kept_types
from functrain.methods._weighing import Weighing
from functrain.models import Bundle, Decoder
from functrain.models._bundle import model_of
from functrain.quant import Quantizer
from functrain.quant._block_types import TYPES, require_type, types_for
from functrain.quant._blocks import block_quantizer
from functrain.sparse._pattern import is_sparse

_FOUR_BIT_TYPES = ("q4_k", "iq4_nl", "q4_0")  # the best comes first
_TOKENS_FOR_SENSITIVITIES = 4096


class _FileTensor(NamedTuple):
    """These are matrices that a GGUF file stores together, and that therefore share a type."""

    matrices: tuple[str, ...]
    entries: list[Entry]
    """There are several if the file splits a matrix, or holds a tied embedding twice."""
    is_sparse: bool
    is_head: bool
    kept_type: str | None
    """The user has fixed this type with `keep_precision`."""

    @property
    def width(self) -> int:
        return self.entries[0].shape[-1]

    @property
    def weights(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries)

    @property
    def is_in_blocks(self) -> bool:
        return self.entries[0].name.startswith("blk.")

    @property
    def possible_types(self) -> list[str]:
        return types_for(self.width, self.is_sparse)

    def size(self, type: str) -> int:
        return sum(entry.size(type) for entry in self.entries)

    def candidates(self, file_type: str | None, float_type: str) -> list[str]:
        """Return the types to choose from. If the whole file has one type, that leaves a single one."""
        if self.kept_type:
            type = self.kept_type
        elif file_type is None:
            return self.possible_types or [float_type]
        elif self.is_head:  # llama.cpp too spends more on the head
            type = "q6_k" if "q6_k" in self.possible_types and file_type != "q8_0" else "q8_0"
        else:
            type = file_type
        if type in TYPES:
            require_type(self.matrices[0], type, self.width, self.is_sparse)
        return [type]


def choose_gguf_types(
    bundle: Bundle,
    format: str | None,
    max_size: int | None,
    keep_precision: Mapping[str, str],
    dtype: str,
    windows: Sequence[Batch],
    weighing: Weighing,
) -> ChosenTypes:
    """Do the work of `choose_types` for a model that has the shapes of its GGUF file."""
    layout = layout_of(bundle)
    float_type = FLOAT_TYPES[dtype]
    tensors = _file_tensors(bundle, layout, keep_precision)
    candidates = _candidates(tensors, format, max_size, float_type)
    # No choice changes the size of the header, the norms, the biases and the small matrices that steer.
    header_size = header_bytes(bundle)
    open_entries = {entry.name for tensor in tensors for entry in tensor.entries}
    fixed_entries = [entry for entry in layout.entries if entry.name not in open_entries]
    fixed_size = header_size + sum(entry.size(entry.unquantized_type(float_type)) for entry in fixed_entries)

    has_choice = any(len(types) > 1 for types in candidates)
    places = [0] * len(tensors)
    if has_choice:
        sizes = [[tensor.size(type) for type in types] for tensor, types in zip(tensors, candidates, strict=True)]
        least_sizes = [min(tensor_sizes) for tensor_sizes in sizes]
        limits = [] if max_size is None else [max_size]
        if format in MIXED_PRECISIONS:
            llama_cpp_size = header_size + _size_in_llama_cpp(layout, tensors, format, float_type)
            llama_cpp_size -= sum(len(key) + len(text) for key, text in description_of(bundle, layout).items())
            limits.append(max(llama_cpp_size, fixed_size + sum(least_sizes)))
        limit = min(limits)
        if fixed_size + sum(least_sizes) > limit:
            raise _too_small(bundle, tensors, least_sizes, fixed_size, limit)
        places = cheapest(sizes, _costs(bundle, tensors, candidates, windows, weighing), limit - fixed_size)

    types: dict[str, str] = {}
    size = fixed_size
    for tensor, tensor_candidates, place in zip(tensors, candidates, places, strict=True):
        type = tensor_candidates[place]
        size += tensor.size(type)
        if type in TYPES:
            types |= dict.fromkeys(tensor.matrices, type)
    return ChosenTypes(types, dtype, size, is_guess=has_choice and not windows)


def gguf_schemes(bundle: Bundle, types: Mapping[str, str]) -> dict[str, str | Quantizer]:
    """Return the `types` of a `shaped` model, with a quantizer in place of each whose columns the file reorders."""
    columns = {name: entry.columns for entry in layout_of(bundle).entries for name in entry.modules}
    return {name: block_quantizer(type, columns[name]) if columns.get(name) else type for name, type in types.items()}


def _file_tensors(bundle: Bundle, layout: Layout, keep_precision: Mapping[str, str]) -> list[_FileTensor]:
    model = model_of(bundle)
    entries_of = quantizable(layout.entries, model, bundle.params)
    # Matrices belong together if they share an entry, or if each shares one with a third.
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in entries_of}
    for entries in entries_of.values():
        names = tuple(dict.fromkeys(name for entry in entries for module in entry.modules for name in group_of[module]))
        group_of |= dict.fromkeys(names, names)
    groups = list(dict.fromkeys(group_of.values()))
    return [
        _FileTensor(
            matrices=names,
            entries=list({entry.name: entry for name in names for entry in entries_of[name]}.values()),
            is_sparse=any(is_sparse(bundle.masks, name) for name in names),
            is_head=names == (model.head_name,),
            kept_type=kept_type,
        )
        for names, kept_type in zip(groups, kept_types(groups, keep_precision), strict=True)
    ]


def _candidates(
    tensors: list[_FileTensor], format: str | None, max_size: int | None, float_type: str
) -> list[list[str]]:
    """Return the types that each tensor may get."""
    if format in TYPES:
        return [tensor.candidates(format, float_type) for tensor in tensors]
    if format or max_size is not None:
        return [tensor.candidates(None, float_type) for tensor in tensors]
    # The default is the best type of 4 bits that all tensors can take. One that can take no type stays as it is.
    open_tensors = [tensor for tensor in tensors if tensor.possible_types and not tensor.kept_type]
    best = next(type for type in _FOUR_BIT_TYPES if all(type in tensor.possible_types for tensor in open_tensors))
    return [tensor.candidates(best if tensor.possible_types else None, float_type) for tensor in tensors]


def _size_in_llama_cpp(layout: Layout, tensors: list[_FileTensor], mixed_precision: str, float_type: str) -> int:
    kept = {entry.name: tensor.kept_type for tensor in tensors for entry in tensor.entries}
    types = llama_cpps_types(mixed_precision, layout, float_type)
    return sum(entry.size(kept.get(entry.name) or type) for entry, type in zip(layout.entries, types, strict=True))


def _costs(
    bundle: Bundle,
    tensors: list[_FileTensor],
    candidates: list[list[str]],
    windows: Sequence[Batch],
    weighing: Weighing,
) -> list[list[float]]:
    """Return the KL that each candidate of each tensor adds. Without windows, every weight is taken to matter alike."""
    sensitivity_of = {}
    if windows:
        batches = max(parallel.size(), _TOKENS_FOR_SENSITIVITIES // windows[0]["inputs"].numel())
        sensitivity_of = weighing.sensitivities(bundle, windows[:batches])

    def cost(name: str, type: str) -> float:
        weight = bundle.params[f"{name}.weight"]
        if windows:
            return sensitivity_of[name] * weighing.relative_error(bundle, name, type)
        return float(weight.numel() / 4 ** TYPES[type].bits)  # each bit quarters the squared error

    costs = []
    for tensor, types in zip(tensors, candidates, strict=True):
        if len(types) == 1:
            costs.append(torch.zeros(1))
        else:
            costs.append(torch.tensor([sum(cost(name, type) for name in tensor.matrices) for type in types]))
    return [tensor_costs.tolist() for tensor_costs in parallel.from_first(costs)]


def _too_small(
    bundle: Bundle, tensors: list[_FileTensor], least_sizes: list[int], fixed_size: int, max_size: int
) -> InputError:
    """Return the error for a size that no types reach. It says how far `shrink` would have to cut the model."""
    model = model_of(bundle)
    reason = (
        f"The smallest GGUF of this model is {in_megabytes(fixed_size + sum(least_sizes))}, which is above `max_size`."
    )
    table_sizes = [size for tensor, size in zip(tensors, least_sizes, strict=True) if not tensor.is_in_blocks]
    size_outside_blocks = fixed_size + sum(table_sizes)
    weights_in_blocks = sum(tensor.weights for tensor in tensors if tensor.is_in_blocks)
    # After a cut, the widths may allow no smaller type than q4_0.
    weights_that_fit = (max_size - size_outside_blocks) * 8 / TYPES["q4_0"].bits
    if weights_that_fit < weights_in_blocks / len(model.blocks):
        return InputError(
            f"{reason} `functrain shrink` cannot get there: what is outside the blocks takes "
            f"{in_megabytes(size_outside_blocks)}."
        )

    parameters = int(tree.size(bundle.params) - weights_in_blocks + weights_that_fit)
    count = f"{parameters // 10**5 / 10}M" if parameters > 10**7 else str(parameters)
    flags = f"--max-parameters {count}"
    if isinstance(model, Decoder) and allows_widths_by_layer(model.config):
        flags += " --widths-by-layer"
    return InputError(f"{reason} First run: functrain shrink --model UNQUANTIZED_MODEL {flags} --data self")


def in_megabytes(size: int) -> str:
    """Write a size for a message. It is rounded up, so that it is enough when a user gives it as `max_size`."""
    digits = 1 if size >= 10**7 else 3
    return f"{math.ceil(size / 10 ** (6 - digits)) / 10**digits}MB"
