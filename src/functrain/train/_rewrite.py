"""A cut or a new mask must change a parameter together with all state that belongs to it, such as its moments."""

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
    """An `Owner` names the parameter or buffer that a leaf of the state, such as one of Adam's moments, belongs to.

    It also holds what the state's `axes()` and `fills()` methods declare for that leaf.
    """

    name: str
    dims: tuple[int | None, ...] | None
    """For each dimension of the leaf, this gives the matching dimension of the owner, or None if there is none.

    The whole field is None if the state declares no `axes()` for the leaf.
    """
    fill: float | Callable[[Tensor], Tensor]
    """Removed entries get this value. It is a number, or a function that gives a whole leaf."""

    def filled(self, leaf: Tensor, live: Tensor) -> Tensor:
        """Return `leaf` with the fill wherever `live`, which broadcasts against it, is false."""
        if not callable(self.fill):
            return leaf.masked_fill(~live, self.fill)
        fill = self.fill(parallel.whole(leaf)).to(leaf.device, leaf.dtype)
        return torch.where(live, leaf, parallel.like(fill, leaf))


def rewritten(state: TrainState, change: Callable[[Owner, Tensor], Tensor], donate: bool) -> TrainState:
    """Replace each leaf that belongs to a parameter or a buffer by `change(owner, leaf)`.

    With `donate`, each old leaf is freed as soon as it is replaced.
    """
    paths, leaves, structure = optree.tree_flatten_with_accessor(state)
    candidates = tree.named(state.params) | state.buffers
    # All owners are found first, so that a refusal comes before any leaf is freed.
    owners = [_owner(path, leaf, candidates) for path, leaf in zip(paths, leaves, strict=True)]

    new_leaves = []
    for owner, leaf in zip(owners, leaves, strict=True):
        new_leaf = leaf if owner is None else change(owner, leaf)
        if donate and new_leaf is not leaf:
            retire(leaf)
        new_leaves.append(new_leaf)
    new_state: TrainState = structure.unflatten(new_leaves)
    return new_state


def _owner(path: optree.PyTreeAccessor, leaf: Tensor, candidates: Params) -> Owner | None:
    """Return the owner of the leaf at this path. A scalar has none, since no cut changes it."""
    name = _name_on_path(path, candidates)
    if name is None or leaf.ndim == 0:
        return None
    owner_shape = candidates[name].shape
    dims = _declared_dims(path, len(owner_shape))
    if not _fits(leaf.shape, owner_shape, dims):
        raise InputError(
            f"Cannot prune {'/'.join(tree.path_parts(path))}: it has shape {tuple(leaf.shape)}, and its parameter "
            f"{tuple(owner_shape)}. State under a parameter's name must have its shape, be a scalar, or declare its "
            "`axes`."
        )
    return Owner(name, dims, _declared(path, "fills", default=0))


def _name_on_path(path: optree.PyTreeAccessor, candidates: Params) -> str | None:
    """Return the name in `candidates` that equals some consecutive parts of `path`, joined by `/`, or else None.

    If several match, the one that ends nearest to the leaf wins. The first part is a field of the `TrainState`, so no
    name starts there.
    """
    parts = tree.path_parts(path)
    for end in range(len(parts), 1, -1):
        # The field of a NamedTuple, such as `mu`, is no parameter's name, unless the parameters are that tuple.
        if end < len(parts) and isinstance(path[end - 1], optree.NamedTupleEntry):
            continue
        for start in range(1, end):
            name = "/".join(parts[start:end])
            if name in candidates:
                return name
    return None


def _fits(shape: torch.Size, owner_shape: torch.Size, dims: tuple[int | None, ...] | None) -> bool:
    if dims is None:
        return shape == owner_shape
    if len(dims) != len(shape):
        return False
    return all(dim is None or size == owner_shape[dim] for dim, size in zip(dims, shape, strict=True))


def _declared(path: optree.PyTreeAccessor, method: str, default: Any) -> Any:
    """Return what the nearest NamedTuple on the path says about this field, in its static method of that name."""
    for entry in reversed(path):
        declarations = getattr(entry.type, method, None)
        if isinstance(entry, optree.NamedTupleEntry) and callable(declarations) and entry.field in declarations():
            return declarations()[entry.field]
    return default


def _declared_dims(path: optree.PyTreeAccessor, owner_ndim: int) -> tuple[int | None, ...] | None:
    """Return the leaf's declared `axes`, with a leading `...` spelled out as the owner's first dimensions."""
    declared = _declared(path, "axes", default=None)
    if declared is None:
        return None
    dims = tuple(declared)
    if dims[:1] != (...,):
        return dims
    trailing = dims[1:]
    return (*range(owner_ndim - len(trailing)), *trailing)
