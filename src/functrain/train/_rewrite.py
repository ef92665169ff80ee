"""Changing every leaf of a state that belongs to a parameter or a buffer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from functrain import parallel, tree
from functrain.errors import InputError
from functrain.train._donated import retire
from functrain.train._state import TrainState
from functrain.tree import Params


class Owner(NamedTuple):
    """The parameter or buffer that a leaf stands under."""

    name: str
    dims: tuple[int | None, ...] | None
    """If the leaf's state declares them: the owner's dimension that each of its own runs along, if any."""
    fill: float | Callable[[Tensor], Tensor]
    """What the leaf's state declares for removed entries: a number, or a function that gives a whole leaf."""

    def filled(self, leaf: Tensor, live: Tensor) -> Tensor:
        """Returns `leaf` with the fill wherever `live`, which broadcasts against it, is false."""
        if not callable(self.fill):
            return leaf.masked_fill(~live, self.fill)
        fill = self.fill(parallel.whole(leaf)).to(leaf.device, leaf.dtype)
        return torch.where(live, leaf, parallel.like(fill, leaf))


def rewritten(state: TrainState, change: Callable[[Owner, Tensor], Tensor], donate: bool) -> TrainState:
    """With `change(owner, leaf)` for each such leaf. With `donate`, each old one is freed as it is replaced."""
    paths, leaves, structure = optree.tree_flatten_with_accessor(state)
    known = tree.named(state.params) | state.buffers
    owners = [_owner(path, leaf, known) for path, leaf in zip(paths, leaves, strict=True)]

    def changed(owner: Owner | None, leaf: Tensor) -> Tensor:
        new = leaf if owner is None else change(owner, leaf)
        if donate and new is not leaf:
            retire(leaf)
        return new

    result: TrainState = structure.unflatten(map(changed, owners, leaves))
    return result


def _owner(path: optree.PyTreeAccessor, leaf: Tensor, known: Params) -> Owner | None:
    parts = [str(entry.field if isinstance(entry, optree.NamedTupleEntry) else entry.entry) for entry in path]
    # The field of a NamedTuple, such as `mu`, is no parameter's name, unless the parameters are that tuple.
    spans = (
        (start, end)
        for end in range(len(parts), 1, -1)
        for start in range(1, end)
        if end == len(parts) or not isinstance(path[end - 1], optree.NamedTupleEntry)
    )
    name = next((own for start, end in spans if (own := "/".join(parts[start:end])) in known), None)
    if name is None or not leaf.ndim:
        return None
    shape, dims = known[name].shape, _declared_dims(path, known[name].ndim)
    fits = leaf.shape == shape if dims is None else len(dims) == leaf.ndim
    if not fits or any(
        dim is not None and size != shape[dim] for dim, size in zip(dims or (), leaf.shape, strict=False)
    ):
        raise InputError(
            f"Cannot prune {'/'.join(parts)}: it has shape {tuple(leaf.shape)}, and its parameter {tuple(shape)}. "
            "State under a parameter's name must have its shape, be a scalar, or declare its `axes`."
        )
    return Owner(name, dims, _declared(path, "fills", 0))


def _declared(path: optree.PyTreeAccessor, method: str, default: Any) -> Any:
    """Returns what the nearest NamedTuple on the path says about this field, in its static method of that name."""
    for entry in reversed(path):
        declarations = getattr(entry.type, method, None)
        if isinstance(entry, optree.NamedTupleEntry) and callable(declarations) and entry.field in declarations():
            return declarations()[entry.field]
    return default


def _declared_dims(path: optree.PyTreeAccessor, rank: int) -> tuple[int | None, ...] | None:
    declared = _declared(path, "axes", None)
    if declared is None:
        return None
    dims = tuple(declared)
    return (*range(rank - len(dims) + 1), *dims[1:]) if dims[:1] == (...,) else dims
