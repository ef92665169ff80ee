"""Each tensor of the converter's file is traced to the model's leaves, one block at a time."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from functrain.io._gguf.header import StoredTensor
from functrain.io._gguf.layout import Conversion, Entry
from functrain.io._gguf.like.comparison import UnclearOriginError
from functrain.io._gguf.like.leaves import Leaves
from functrain.io._gguf.like.matrices import MatrixSearch
from functrain.io._gguf.like.vectors import VectorSearch

FLOAT_TENSORS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.*)")


class MismatchError(Exception):
    """The file does not fit these weights. The message is the rest of a sentence about the file."""


def block_of(tensor_name: str) -> int | None:
    match = _BLOCK.fullmatch(tensor_name)
    return int(match[1]) if match else None


def values_of(stored: StoredTensor) -> Tensor:
    """Return a copy of a tensor of floats, in its stored type."""
    return torch.tensor(stored.data).view(FLOAT_TENSORS[stored.type_name]).view(stored.shape)


def traced_entries(
    tensors: Mapping[str, StoredTensor],
    leaves: Leaves,
    to_write: Leaves,
    usual: Mapping[str, Sequence[tuple[str, ...]]],
    factors: Sequence[float],
) -> dict[str, Entry]:
    """Return the entry of each tensor, as a comparison with `leaves` shows it.

    The entries will be applied to `to_write`, which are those same leaves or those of a model tuned from them. `usual`
    comes from `usual_leaves`, and `factors` are those that the converter may have applied.
    """
    by_block: dict[int | None, dict[str, StoredTensor]] = defaultdict(dict)
    for name, stored in tensors.items():
        by_block[block_of(name)][name] = stored
    # In a file of 16 bits, the converter keeps in F32 what llama.cpp cannot take in any other type.
    is_all_f32 = all(stored.type_name == "f32" for stored in tensors.values())
    overlayable = set(leaves.model.overlayable)

    entries: dict[str, Entry] = {}
    for block in (None, *range(len(leaves.model.blocks))):
        for name, entry in _entries_of_block(by_block[block], block, leaves, to_write, usual, factors).items():
            is_matrix = len(entry.shape) > 1 and set(entry.modules) <= overlayable
            entries[name] = entry._replace(is_f32=not is_matrix if is_all_f32 else tensors[name].type_name == "f32")
    if beyond := [name for name in tensors if name not in entries]:
        raise MismatchError(f"has {beyond[0]}, and the model has no such block")
    _require_same_offsets(entries)
    return entries


def _entries_of_block(
    tensors: Mapping[str, StoredTensor],
    block: int | None,
    leaves: Leaves,
    to_write: Leaves,
    usual: Mapping[str, Sequence[tuple[str, ...]]],
    factors: Sequence[float],
) -> dict[str, Entry]:
    names = leaves.of_block(block)
    entries: dict[str, Entry] = {}
    # Rows that are equal in a base may differ in the model that was tuned from it.
    matrices = MatrixSearch(leaves, names, factors, any_twin=leaves is to_write)
    vectors = VectorSearch(leaves, names, to_write, entries)
    doubts: dict[str, str] = {}

    def trace(search: MatrixSearch | VectorSearch, name: str) -> None:
        if name in entries or name in doubts:
            return
        tensor = values_of(tensors[name])
        try:
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise UnclearOriginError("is not finite")
            entry = search.filled_in(Entry(name, tensors[name].shape), tensor, usual.get(name, ()))
        except UnclearOriginError as doubt:
            doubts[name] = str(doubt)
            return
        if entry:
            entries[name] = entry

    for name in tensors:
        if "norm" not in name:  # A norm for each head looks like a matrix.
            trace(matrices, name)
    # Vectors follow the matrices' orders. One with no usual leaves chooses from what the others have left.
    for name in sorted(tensors, key=lambda name: (name not in usual, "norm" in name, name.endswith(".bias"))):
        trace(vectors, name)
    _require_complete(entries, tensors, doubts, leaves, names)
    return entries


def _require_complete(
    entries: Mapping[str, Entry],
    tensors: Mapping[str, StoredTensor],
    doubts: Mapping[str, str],
    leaves: Leaves,
    names: Sequence[str],
) -> None:
    """Raise unless each of a block's tensors has an entry, and the entries hold all leaves that have these `names`."""
    held = {leaf for entry in entries.values() for leaf in entry.leaves}
    lacking = [name for name in names if name not in held and name not in leaves.model.constants]
    lacking_matrices = [matrix for matrix in leaves.model.overlayable if f"{matrix}.weight" in lacking]
    # Each matrix that is in doubt may be one of those that are lacking.
    if len(lacking_matrices) > sum(len(tensors[name].shape) > 1 for name in doubts):
        raise MismatchError(f"lacks the matrix {lacking_matrices[0]}")
    untraced = [name for name in (*doubts, *tensors) if name not in entries]
    if untraced:
        raise MismatchError(f"has {untraced[0]}, which {doubts.get(untraced[0], 'matches nothing in the model')}")
    if lacking:
        raise MismatchError(f"lacks {lacking[0]}")


def _require_same_offsets(entries: Mapping[str, Entry]) -> None:
    """Raise unless a tensor has the same offset in each block. Otherwise an edit of the model has passed for one."""
    first_of_kind: dict[str, tuple[str, Conversion]] = {}
    for name, entry in entries.items():
        first, conversion = first_of_kind.setdefault(_BLOCK.sub(r"\2", name), (name, entry.conversion))
        if entry.conversion.shift != conversion.shift:
            raise MismatchError(f"has {first} and {name}, which differ from the model by different offsets")
