"""A partition trains different leaves with different optimizers."""

from collections.abc import Callable, Mapping

from torch import Tensor

from functrain import tree
from functrain.errors import InputError
from functrain.optim._transform import Transform, checked_update, require_transform
from functrain.random import Key
from functrain.tree import Tree


def is_router(name: str, leaf: Tensor) -> bool:
    """Tell whether this is an MoE router's matrix. transformers calls many of them `gate`, as some MLPs do theirs."""
    words = name.split(".")
    is_narrow_gate = len(words) > 4 and words[-2:] == ["gate", "weight"] and len(leaf) < leaf.shape[-1]
    return words[0] == "blocks" and ("router" in words or is_narrow_gate) and words[-1] == "weight"


def block_matrices(name: str, leaf: Tensor) -> bool:
    """Choose the matrices inside a model's blocks, and no embeddings, head, routers, norm weights or biases."""
    return leaf.ndim == 2 and name.startswith("blocks.") and not is_router(name, leaf)


def partition(
    where: Callable[[str, Tensor], bool | str],
    chosen: Transform | Mapping[str, Transform],
    rest: Transform | None = None,
) -> Transform:
    """Apply `chosen` to the leaves for which `where(name, leaf)` is true, and `rest` to the others.

    The training step's `lr` metric is the learning rate of `rest`.

    >>> optimizer = partition(block_matrices, ft.optim.muon(0.02), ft.optim.adamw(2e-3))

    For more than two parts, `where` returns a label, and `chosen` maps the labels to transforms. The step then reports
    the `lr` of the label that sorts first.

    >>> by_ndim = partition(lambda name, leaf: f"{leaf.ndim}d", {"1d": ft.optim.sgdm(0.1), "2d": ft.optim.lion(1e-4)})
    """
    if isinstance(chosen, Mapping) and rest is None:
        transforms = dict(chosen)
    elif not isinstance(chosen, Mapping) and rest is not None:
        transforms = {"rest": rest, "selected": chosen}
    else:
        raise InputError("partition takes two transforms, or one mapping from labels to transforms.")
    for label, transform in transforms.items():
        require_transform(transform, f"The part {label!r} of the partition")

    def label_of(name: str, leaf: Tensor) -> str:
        label = where(name, leaf)
        if rest is not None:
            return "selected" if label else "rest"
        if not isinstance(label, str) or label not in transforms:
            raise InputError(f"{name} has the label {label!r}, and there are transforms for: {', '.join(transforms)}.")
        return label

    def part_of(like_params: Tree, label: str) -> Tree:
        """Return the leaves with this label. A flat dict drops the others, and a nested tree has None for them."""
        part = tree.map_named(lambda name, leaf: leaf if label_of(name, leaf) == label else None, like_params)
        is_flat = type(like_params) is dict and all(isinstance(leaf, Tensor) for leaf in like_params.values())
        if is_flat:
            return {name: leaf for name, leaf in part.items() if leaf is not None}
        return part

    def init(params: Tree) -> Tree:
        parts = {label: part_of(params, label) for label in transforms}
        if rest is not None and not tree.leaves(parts["selected"]):
            raise InputError(f"No trainable leaf is chosen for {transforms['selected'].name}.")
        return {label: transforms[label].init(part) for label, part in parts.items() if tree.leaves(part)}

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        updates_by_name: dict[str, Tensor] = {}
        new_state = {}
        for label, part_state in state.items():
            part_updates, new_state[label] = checked_update(
                transforms[label], part_of(grads, label), part_state, part_of(params, label), step, key
            )
            updates_by_name |= tree.named(part_updates)
        return tree.map_named(lambda name, _: updates_by_name[name], grads), new_state

    leafwise = all(transform.leafwise for transform in transforms.values())
    return Transform(init, update, "partition", leafwise)
