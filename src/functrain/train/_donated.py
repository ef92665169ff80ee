"""The donated mode gives the same results as `_pure`, but writes them into the state's own memory.

The step first calls `take_over`, which makes the caller's tensors unusable. `mask`, `scale`, `commit`, `observe`
and `descend` are the in-place versions of those in `_pure`.
"""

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
from functrain.optim._transform import checked_update
from functrain.parallel._shards import from_own
from functrain.random import Key
from functrain.train._probe import Probe, View, observed
from functrain.train._state import Metrics
from functrain.train._structure_checks import in_form_of, require_like_params
from functrain.tree import Params, Tree

mask = masks.apply_in_place


class Donated(Tensor):
    """A donated tensor's class is changed to this one, which raises on any use.

    If the tensor were only emptied, a later use could go unnoticed: its sum, for example, would be zero.
    """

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
    holds_no_memory = type(tensor).__name__ in ("Donated", "DonatedShards", "Paged")
    if holds_no_memory:
        return
    if parallel.is_sharded(tensor):
        with torch.no_grad():
            retire(parallel.local(tensor))
        tensor.__class__ = _donated_subclass(type(tensor))
    else:
        tensor.data = _empty_tensor(tensor.dtype, tensor.device)
        tensor.__class__ = Donated


@cache
def _empty_tensor(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


@cache
def _donated_subclass(sharded_class: type) -> type[Tensor]:
    """Return a subclass that acts as `Donated` does. An object's class can only change to one with the same slots."""
    methods = {name: vars(Donated)[name] for name in ("__torch_function__", "__repr__")}
    return type("DonatedShards", (sharded_class,), {"__slots__": (), **methods})


def aliased(state: Tree) -> set[int]:
    """Return the ids of the leaves of which the caller may hold a view, a `detach()` or a `numpy()`."""
    return {id(leaf) for leaf in tree.leaves(state) if type(leaf) is Tensor and compat.has_aliases(leaf)}


def take_over(state: Tree, aliased_ids: set[int]) -> Tree:
    """Return the same memory under new tensor objects, and make the old objects unusable.

    A leaf is copied instead if it is unfit to write into, or if it has aliases, which must keep their values.
    """
    claimed_storages: set[int] = set()

    def claim(leaf: Tensor) -> Tensor:
        if parallel.is_sharded(leaf):
            return from_own(claim(parallel.local(leaf)), leaf.shape)
        storage = leaf.untyped_storage()
        fills_its_storage = leaf.is_contiguous() and leaf.nbytes == storage.nbytes()
        is_shared = id(storage) in claimed_storages or id(leaf) in aliased_ids
        if is_shared or not fills_its_storage or type(leaf) is not Tensor:
            return leaf.detach().clone(memory_format=torch.contiguous_format)
        claimed_storages.add(id(storage))
        return leaf.detach()

    new_state = tree.map(claim, state)
    for leaf in tree.leaves(state):
        if type(leaf) is Tensor or parallel.is_sharded(leaf):
            retire(leaf)
    return new_state


def scale(factor: Tensor, grads: Tree) -> Tree:
    """Multiply `grads` by `factor`, in place."""
    known_to_be_one = factor.is_cpu and factor == 1
    if not known_to_be_one:
        compat.foreach("mul_", tree.leaves(parallel.local(grads)), factor)
    return grads


def commit(ok: Tensor, new: Tree, old: Tree) -> Tree:
    """Write `new` over `old`, unless the step is skipped."""
    new = in_form_of(new, old)
    if _known_to_be_skipped(ok):
        return old

    leaves, structure = optree.tree_flatten(old)
    changed = {index: leaf for index, leaf in enumerate(structure.flatten_up_to(new)) if leaf is not leaves[index]}
    if not ok.is_cpu:
        changed = tree.where(ok, changed, {index: leaves[index] for index in changed})

    # A new leaf may share memory with a different old leaf, as when a history shifts by one. Such a leaf is copied
    # before any old leaf is overwritten.
    sources = _copied_if_shared(list(changed.values()), leaves)
    for index, new_leaf in changed.items():
        leaves[index] = leaves[index].to(torch.promote_types(new_leaf.dtype, leaves[index].dtype))
    _in_place("copy_", [leaves[index] for index in changed], sources)
    return structure.unflatten(leaves)


def observe(probe: Probe, state: Tree, view: View, ok: Tensor) -> tuple[Tree, Metrics]:
    """Run a probe, overwrite its state, and return that state and the metrics."""
    if probe.leafwise and _is_flat(view.params):
        return _observe_by_bucket(probe, state, view, ok), {}
    new_state, metrics = observed(probe, state, view)
    # A metric may be a leaf of a state that is about to be overwritten.
    metrics = {name: value.clone() if isinstance(value, Tensor) else value for name, value in metrics.items()}
    return commit(ok, new_state, state), metrics


def _observe_by_bucket(probe: Probe, state: Tree, view: View, ok: Tensor) -> Tree:
    if _known_to_be_skipped(ok):
        return state

    def update_bucket(names: list[str], bucket_state: Tree) -> Tree:
        bucket_view = replace(view, params=_subset(view.params, names), grads=_subset(view.grads, names))
        return observed(probe, bucket_state, bucket_view)[0]

    return _update_by_bucket(update_bucket, state, view.params, ok)


def descend(
    optimizer: Transform, grads: Tree, view: View, key: Key, mask: Callable[[Tree], Tree], ok: Tensor
) -> tuple[Tree, Tree]:
    """Run the optimizer, overwrite the parameters and its state, and return both."""
    if _known_to_be_skipped(ok):
        return view.params, view.opt

    if optimizer.fused and len({leaf.dtype for leaf in tree.leaves(view.params)}) == 1:
        opt = _descend_fused(optimizer, grads, view, key, ok)
    elif optimizer.leafwise and _is_flat(view.params):
        opt = _descend_by_bucket(optimizer, grads, view, key, ok)
    else:
        opt = _descend_all_at_once(optimizer, grads, view, key, ok)
    # Dead weights were zero, so zeroing them again is the same as masking the update.
    return mask(view.params), opt


def _descend_fused(optimizer: Transform, grads: Tree, view: View, key: Key, ok: Tensor) -> Tree:
    """Run the optimizer's kernel on this rank's part of each leaf."""
    assert optimizer.fused
    grads, opt, params = parallel.local((grads, view.opt, view.params))
    # A fused kernel walks through memory in order, so it needs the gradient laid out like the state.
    grads = tree.map(Tensor.contiguous, grads)
    optimizer.fused(grads, opt, params, params, step=view.step, key=key, ok=ok)
    return view.opt


def _descend_by_bucket(optimizer: Transform, grads: Tree, view: View, key: Key, ok: Tensor) -> Tree:
    """Run the optimizer's formula on a few leaves at a time, so that its temporaries stay small."""

    def update_bucket(names: list[str], bucket_opt: Tree) -> Tree:
        params = _subset(view.params, names)
        updates, new_opt = checked_update(optimizer, _subset(grads, names), bucket_opt, params, view.step, key)
        new_opt = _copied_if_shared(new_opt, params)  # The new state may hold the parameters, which change next.
        require_like_params(updates, params, f"The optimizer {optimizer.name!r}")
        if ok.is_cpu:
            _in_place("add_", params, updates)
        else:
            _in_place("copy_", params, tree.where(ok, tree.add(params, updates), params))
        return new_opt

    return _update_by_bucket(update_bucket, view.opt, view.params, ok)


def _descend_all_at_once(optimizer: Transform, grads: Tree, view: View, key: Key, ok: Tensor) -> Tree:
    """Run the optimizer's formula on the whole tree, and copy the results back."""
    params = view.params
    updates, new_opt = checked_update(optimizer, grads, view.opt, params, view.step, key)
    require_like_params(updates, params, f"The optimizer {optimizer.name!r}")
    # The order matters: `updates` may be leaves of the old state, and the new state may hold `params`.
    new_params = tree.add(params, updates)
    opt = commit(ok, new_opt, view.opt)
    _in_place("copy_", params, new_params if ok.is_cpu else tree.where(ok, new_params, params))
    return opt


def _update_by_bucket(update: Callable[[list[str], Tree], Tree], state: Tree, params: Params, ok: Tensor) -> Tree:
    """Call `update(names, state)` for a few parameters at a time, and write each result back.

    In the state that `update` gets, dicts that are keyed by parameter, such as Adam's moments, are cut down to `names`.
    Other leaves, such as a count, are passed whole.
    """

    def is_dict_by_parameter(node: Any) -> bool:
        return _is_flat(node) and bool(node) and node.keys() <= params.keys()

    nodes, structure = optree.tree_flatten(state, is_leaf=is_dict_by_parameter)
    dict_indices = [index for index, node in enumerate(nodes) if isinstance(node, dict)]

    def dicts_among(nodes: list[Any]) -> list[Params]:
        return [nodes[index] for index in dict_indices]

    new_nodes = nodes
    for names in foreach.buckets(params, lambda name: params[name]):
        old_nodes = [_subset(node, names) if isinstance(node, dict) else node for node in nodes]
        new_nodes = structure.flatten_up_to(update(names, structure.unflatten(old_nodes)))
        written_dicts = commit(ok, dicts_among(new_nodes), dicts_among(old_nodes))
        for index, written in zip(dict_indices, written_dicts, strict=True):
            nodes[index].update(written)

    # What all parameters share, such as a count, is written last, after every bucket has seen its old value.
    pairs = zip(new_nodes, nodes, strict=True)
    return structure.unflatten([old if isinstance(old, dict) else commit(ok, new, old) for new, old in pairs])


def _known_to_be_skipped(ok: Tensor) -> bool:
    """Return whether `ok` is on a CPU and false, which means that the step is skipped.

    Reading `ok` from a GPU would make the host wait. There the writes always run, and keep the old values if it is
    false.
    """
    return ok.is_cpu and not ok


def _copied_if_shared(values: Tree, overwritten: Tree) -> Tree:
    """Return `values`, with a copy of each leaf that shares its memory with a leaf of `overwritten`."""
    storages = {_storage_id(leaf) for leaf in tree.leaves(overwritten)}
    return tree.map(lambda leaf: leaf.clone() if _storage_id(leaf) in storages else leaf, values)


def _storage_id(tensor: Tensor) -> int:
    return id(parallel.local(tensor).untyped_storage())


def _in_place(method: str, targets: Tree, sources: Tree) -> None:
    """Call a tensor method, such as `copy_`, on each target with its source."""

    def on_lists(targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
        compat.foreach(method, targets, sources)
        return targets

    tree.map_at_once(on_lists, getattr(Tensor, method), targets, sources)


def _is_flat(params: Tree) -> bool:
    return isinstance(params, dict) and all(isinstance(leaf, Tensor) for leaf in params.values())


def _subset(leaves: Params, names: list[str]) -> Params:
    return {name: leaves[name] for name in names if name in leaves}
