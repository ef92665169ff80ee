"""The donated way to carry out a step: the same results as `_pure`, written into the state's own buffers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

from functrain import masks, parallel, tree
from functrain._runtime import compat, foreach
from functrain.optim import Transform
from functrain.optim._transform import updated
from functrain.parallel._shards import from_own
from functrain.random import Key
from functrain.train._probe import Probe, View, observed
from functrain.train._pure import in_form_of, like_params
from functrain.train._state import Metrics
from functrain.tree import Tree

mask = masks.apply_in_place


class Donated(Tensor):
    """What a donated tensor turns into. Merely emptied, it would sum to zero without a word."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise RuntimeError(
            "This tensor was donated, and its memory now belongs to a newer state. Use the state that the call "
            "returned, or donate a copy: functrain.tree.map(torch.clone, state)."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<donated tensor>"


def retire(tensor: Tensor) -> None:
    """Make a tensor object unusable, and release its hold on its memory."""
    if type(tensor).__name__ in ("Donated", "DonatedShards", "Paged"):
        return
    if parallel.is_sharded(tensor):
        with torch.no_grad():
            retire(parallel.local(tensor))
        tensor.__class__ = _donated_kind_of(type(tensor))
    else:
        tensor.data = _nothing(tensor.dtype, tensor.device)
        tensor.__class__ = Donated


@cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


@cache
def _donated_kind_of(kind: type) -> type[Tensor]:
    """An object's class can only change to one with the same slots."""
    refusals = {name: vars(Donated)[name] for name in ("__torch_function__", "__repr__")}
    return type("DonatedShards", (kind,), {"__slots__": (), **refusals})


def _storage(tensor: Tensor) -> int:
    return id(parallel.local(tensor).untyped_storage())


def _skipped(ok: Tensor) -> bool:
    """Whether the step is known not to count. Asking a GPU would make the host wait, so there the work is masked."""
    return ok.is_cpu and not ok


def aliased(state: Tree) -> set[int]:
    """The ids of the leaves of which the caller may hold a view, a `detach()` or a `numpy()`."""
    return {id(leaf) for leaf in tree.leaves(state) if type(leaf) is Tensor and compat.has_aliases(leaf)}


def take_over(state: Tree, shared: set[int]) -> Tree:
    """The same memory under new tensor objects; the old ones stop working.

    A leaf is copied if it is unfit to write into, or among the `shared` ones, whose aliases must keep their values.
    """
    seen: set[int] = set()

    def own(leaf: Tensor) -> Tensor:
        if parallel.is_sharded(leaf):
            return from_own(own(parallel.local(leaf)), leaf.shape)
        storage = leaf.untyped_storage()
        if (
            not leaf.is_contiguous()
            or leaf.nbytes != storage.nbytes()
            or id(storage) in seen
            or id(leaf) in shared
            or type(leaf) is not Tensor
        ):
            return leaf.detach().clone(memory_format=torch.contiguous_format)
        seen.add(id(storage))
        return leaf.detach()

    taken = tree.map(own, state)
    for leaf in tree.leaves(state):
        if type(leaf) is Tensor or parallel.is_sharded(leaf):
            retire(leaf)
    return taken


def commit(ok: Tensor, new: Tree, old: Tree) -> Tree:
    """Write `new` over `old` if the step counts."""
    new = in_form_of(new, old)
    if _skipped(ok):
        return old
    olds, structure = optree.tree_flatten(old)
    changed = {place: n for place, n in enumerate(structure.flatten_up_to(new)) if n is not olds[place]}
    if not ok.is_cpu:
        changed = tree.where(ok, changed, {place: olds[place] for place in changed})
    overwritten = {_storage(leaf) for leaf in olds}
    # A new leaf may be another old one, as when a history shifts by one. Save it before that one is overwritten.
    sources = [n.clone() if _storage(n) in overwritten else n for n in changed.values()]
    for place, n in changed.items():
        olds[place] = olds[place].to(torch.promote_types(n.dtype, olds[place].dtype))
    _in_place("copy_", [olds[place] for place in changed], sources)
    return structure.unflatten(olds)


def _in_place(name: str, targets: Tree, sources: Tree) -> None:
    def together(targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
        compat.foreach(name, targets, sources)
        return targets

    tree.map_at_once(together, getattr(Tensor, name), targets, sources)


def observe(probe: Probe, state: Tree, view: View, ok: Tensor) -> tuple[Tree, Metrics]:
    if not (probe.leafwise and _is_flat(view.params)):
        new, metrics = observed(probe, state, view)
        # A metric may be a leaf of a state that is about to change.
        metrics = {name: value.clone() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        return commit(ok, new, state), metrics

    def some_leaves(names: list[str], part: Tree) -> Tree:
        narrowed = replace(view, params=_only(names, view.params), grads=_only(names, view.grads))
        return observed(probe, part, narrowed)[0]

    return state if _skipped(ok) else _by_bucket(some_leaves, state, view.params, ok), {}


def scale(factor: Tensor, grads: Tree) -> Tree:
    if not (factor.is_cpu and factor == 1):
        compat.foreach("mul_", tree.leaves(parallel.local(grads)), factor)
    return grads


def descend(
    optimizer: Transform, grads: Tree, view: View, key: Key, mask: Callable[[Tree], Tree], ok: Tensor
) -> tuple[Tree, Tree]:
    """The new parameters and optimizer state."""
    params, opt = view.params, view.opt
    if _skipped(ok):
        return params, opt

    def some_leaves(names: list[str], part: Tree) -> Tree:
        own = _only(names, params)
        updates, part = updated(optimizer, _only(names, grads), part, own, view.step, key)
        moving = {_storage(leaf) for leaf in own.values()}
        part = tree.map(lambda leaf: leaf.clone() if _storage(leaf) in moving else leaf, part)
        updates = like_params(optimizer, updates, own)
        if ok.is_cpu:
            _in_place("add_", own, updates)
        else:
            _in_place("copy_", own, tree.where(ok, tree.add(own, updates), own))
        return part

    if optimizer.fused and len({leaf.dtype for leaf in tree.leaves(params)}) == 1:
        # A fused kernel walks memory, so it needs the gradient laid out like the state.
        own_grads, own_opt, own = parallel.local((grads, opt, params))
        optimizer.fused(tree.map(Tensor.contiguous, own_grads), own_opt, own, own, step=view.step, key=key, ok=ok)
    elif optimizer.leafwise and _is_flat(params):
        opt = _by_bucket(some_leaves, opt, params, ok)
    else:
        updates, new = updated(optimizer, grads, opt, params, view.step, key)
        # In this order, since `updates` may be an old leaf of the state, and `new` may hold `params`.
        moved = tree.add(params, like_params(optimizer, updates, params))
        opt = commit(ok, new, opt)
        _in_place("copy_", params, moved if ok.is_cpu else tree.where(ok, moved, params))
    # Dead weights were zero, so zeroing them again is the same as masking the update.
    return mask(params), opt


def _is_flat(params: Tree) -> bool:
    return isinstance(params, dict) and all(isinstance(leaf, Tensor) for leaf in params.values())


def _only(names: list[str], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: leaves[name] for name in names if name in leaves}


def _by_bucket(update: Callable[[list[str], Tree], Tree], state: Tree, params: dict[str, Tensor], ok: Tensor) -> Tree:
    """Run `update(names, state)` on the state cut down to a few parameters at a time, and write each result back."""

    def by_parameter(node: Any) -> bool:
        return _is_flat(node) and bool(node) and node.keys() <= params.keys()

    nodes, structure = optree.tree_flatten(state, is_leaf=by_parameter)
    results = nodes
    for names in foreach.buckets(params, params.__getitem__):
        parts = [_only(names, node) if isinstance(node, dict) else node for node in nodes]
        results = structure.flatten_up_to(update(names, structure.unflatten(parts)))
        own = [place for place, part in enumerate(parts) if isinstance(part, dict)]
        written = commit(ok, [results[place] for place in own], [parts[place] for place in own])
        for place, part in zip(own, written, strict=True):
            nodes[place].update(part)
    # What all leaves share, such as a count, moves once, after each of them has seen the old value.
    pairs = zip(results, nodes, strict=True)
    return structure.unflatten([old if isinstance(old, dict) else commit(ok, new, old) for new, old in pairs])
