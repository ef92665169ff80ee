"""The tensors of a GGUF file, and the types among which each may choose."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from functrain.errors import InputError
from functrain.io._gguf.layout import Entry, Layout, quantizable
from functrain.io._gguf.write import header_bytes, layout_of
from functrain.methods._llama_cpp_types import MIXED_PRECISIONS, MXFP4_MOE
from functrain.methods._types import kept_types
from functrain.models import Bundle
from functrain.models._bundle import model_of
from functrain.quant._block_types import TYPE_OF_FORMAT, TYPES, types_for
from functrain.sparse._pattern import is_sparse

_FOUR_BIT_TYPES = ("q4_k", "iq4_nl", "q4_0")  # the best comes first
_LARGER_K_TYPES = ("q5_k", "q4_k", "q3_k")


class FileTensor(NamedTuple):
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
    def is_of_experts(self) -> bool:
        return len(self.entries[0].shape) > 2

    @property
    def possible_types(self) -> list[str]:
        return types_for(self.width, self.is_sparse)

    def size(self, type: str) -> int:
        return sum(entry.size(type) for entry in self.entries)

    def can_take(self, type: str) -> bool:
        return type not in TYPES or type in self.possible_types

    def candidates(self, file_type: str | None, choices: list[str], float_type: str) -> list[str]:
        """Return those of the `choices` that it can take. If the whole file has one type, that leaves a single one."""
        if self.kept_type:
            return [TYPE_OF_FORMAT.get(self.kept_type, self.kept_type)]
        if file_type is None:
            return [type for type in choices if self.can_take(type)] or [float_type]
        if self.is_head:  # llama.cpp too spends more on the head
            return ["q6_k" if self.can_take("q6_k") and file_type != "q8_0" else "q8_0"]
        return [file_type]

    def least_size(self, candidates: list[str], float_type: str) -> int:
        """Return its size in the smallest candidate. For one that it cannot take, the next finer type stands in."""
        if self.can_take(candidates[0]):
            return min(map(self.size, candidates))
        finer = [type for type in self.possible_types if TYPES[type].bits > TYPES[candidates[0]].bits]
        return min(map(self.size, [*finer, float_type]))


class Candidates(NamedTuple):
    """This describes all files that a request allows for one model, which has the shapes of its file."""

    bundle: Bundle
    layout: Layout
    tensors: list[FileTensor]
    types: list[list[str]]
    """Each of the tensors has here the types that it may get."""
    least_sizes: list[int]
    header_size: int
    fixed_size: int
    """No choice changes the size of the header, the norms, the biases and the small matrices that steer."""

    @property
    def least_size(self) -> int:
        return self.fixed_size + sum(self.least_sizes)

    @property
    def all_fit(self) -> bool:
        return all(tensor.can_take(types[0]) for tensor, types in zip(self.tensors, self.types, strict=True))


def candidates_for(
    bundle: Bundle, format: str | None, has_max_size: bool, keep_precision: Mapping[str, str], float_type: str
) -> Candidates:
    """Return the candidates of a `shaped` model. A type that the user has named is among them even if it cannot fit."""
    layout = layout_of(bundle)
    tensors = _file_tensors(bundle, layout, keep_precision)
    file_types = _file_types(tensors, format, has_max_size)
    choices = _choices(format)
    types = [tensor.candidates(type, choices, float_type) for tensor, type in zip(tensors, file_types, strict=True)]
    least_sizes = [tensor.least_size(each, float_type) for tensor, each in zip(tensors, types, strict=True)]

    header_size = header_bytes(bundle)
    open_entries = {entry.name for tensor in tensors for entry in tensor.entries}
    fixed_entries = [entry for entry in layout.entries if entry.name not in open_entries]
    fixed_size = header_size + sum(entry.size(entry.unquantized_type(float_type)) for entry in fixed_entries)
    return Candidates(bundle, layout, tensors, types, least_sizes, header_size, fixed_size)


def _file_types(tensors: list[FileTensor], format: str | None, has_max_size: bool) -> list[str | None]:
    """Return, for each tensor, the type that the format names, or None if it leaves a choice."""
    if format in TYPE_OF_FORMAT:
        return [TYPE_OF_FORMAT[format]] * len(tensors)
    if format == MXFP4_MOE:
        if not any(tensor.is_of_experts for tensor in tensors):
            raise InputError(f"{MXFP4_MOE} is for a model with experts. `mxfp4-gguf` gives that type to any model.")
        return ["mxfp4" if tensor.is_of_experts else "q8_0" for tensor in tensors]
    if format or has_max_size:
        return [None] * len(tensors)
    # The default is the best type of 4 bits that all tensors can take. One that can take no type stays as it is.
    open_tensors = [tensor for tensor in tensors if tensor.possible_types and not tensor.kept_type]
    best = next(type for type in _FOUR_BIT_TYPES if all(tensor.can_take(type) for tensor in open_tensors))
    return [best if tensor.possible_types else None for tensor in tensors]


def _choices(format: str | None) -> list[str]:
    """Return the types among which a size or a mixed precision chooses.

    MXFP4 is not one, since it has twice the error of the other types of 4 bits. The mixtures from Q3_K_S up keep to the
    types that a user expects in them: none is smaller than `q3_k`, and none has a codebook, which is slower to run.
    """
    types = [type for type in TYPES if type != "mxfp4"]
    if MIXED_PRECISIONS.get(format or "") in _LARGER_K_TYPES:
        return [type for type in types if TYPES[type].bits >= TYPES["q3_k"].bits and not TYPES[type].codebook]
    return types


def _file_tensors(bundle: Bundle, layout: Layout, keep_precision: Mapping[str, str]) -> list[FileTensor]:
    model = model_of(bundle)
    entries_of = quantizable(layout.entries, model, bundle.params)
    # Matrices belong together if they share an entry, or if each shares one with a third.
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in entries_of}
    for entries in entries_of.values():
        names = tuple(dict.fromkeys(name for entry in entries for module in entry.modules for name in group_of[module]))
        group_of |= dict.fromkeys(names, names)
    groups = list(dict.fromkeys(group_of.values()))
    return [
        FileTensor(
            matrices=names,
            entries=list({entry.name: entry for name in names for entry in entries_of[name]}.values()),
            is_sparse=any(is_sparse(bundle.masks, name) for name in names),
            is_head=names == (model.head_name,),
            kept_type=kept_type,
        )
        for names, kept_type in zip(groups, kept_types(groups, keep_precision), strict=True)
    ]
