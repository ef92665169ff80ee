"""Different optimizers for different leaves."""

from collections.abc import Callable, Mapping

from torch import Tensor

from functrain import tree
from functrain.errors import InputError
from functrain.optim._transform import Transform, require_transform, updated
from functrain.random import Key
from functrain.tree import Tree


def is_router(name: str) -> bool:
    return name.startswith("blocks.") and name.endswith(".router.weight")


def block_matrices(name: str, leaf: Tensor) -> bool:
    """Choose the matrices inside the decoder's blocks: no embeddings, head, routers, gains or biases."""
    return leaf.ndim == 2 and name.startswith("blocks.") and not is_router(name)


def partition(
    where: Callable[[str, Tensor], bool | str],
    chosen: Transform | Mapping[str, Transform],
    rest: Transform | None = None,
) -> Transform:
    """`chosen` on the leaves that `where(name, leaf)` chooses, and `rest` on the others, whose `lr` the step reports.

    For more parts, `where` returns labels and `chosen` maps them to transforms. The step reports the `lr` of the label
    that sorts first.

    >>> optimizer = partition(block_matrices, ft.optim.muon(0.02), ft.optim.adamw(2e-3))
    >>> by_rank = partition(lambda name, leaf: f"{leaf.ndim}d", {"1d": ft.optim.sgdm(0.1), "2d": ft.optim.lion(1e-4)})
    """
    if isinstance(chosen, Mapping) and rest is None:
        parts = dict(chosen)
    elif not isinstance(chosen, Mapping) and rest is not None:
        parts = {"rest": rest, "selected": chosen}
    else:
        raise InputError("partition takes two transforms, or one mapping from labels to transforms.")
    for label, transform in parts.items():
        require_transform(transform, f"The part {label!r} of the partition")

    def label_of(name: str, leaf: Tensor) -> str:
        label = where(name, leaf) if rest is None else "selected" if where(name, leaf) else "rest"
        if not isinstance(label, str) or label not in parts:
            raise InputError(f"{name} has the label {label!r}, and there are transforms for: {', '.join(parts)}.")
        return label

    def part(like_params: Tree, label: str) -> Tree:
        """In a nested tree, the other leaves are None."""
        own = tree.map_named(lambda name, leaf: leaf if label_of(name, leaf) == label else None, like_params)
        flat = type(like_params) is dict and all(isinstance(leaf, Tensor) for leaf in like_params.values())
        return {name: leaf for name, leaf in own.items() if leaf is not None} if flat else own

    def init(params: Tree) -> Tree:
        own = {label: found for label in parts if tree.leaves(found := part(params, label))}
        if rest and "selected" not in own:
            raise InputError(f"No trainable leaf is chosen for {parts['selected'].name}.")
        return {label: parts[label].init(found) for label, found in own.items()}

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        updates, states = dict[str, Tensor](), {}
        for label, own in state.items():
            moves, states[label] = updated(parts[label], part(grads, label), own, part(params, label), step, key)
            updates |= tree.named(moves)
        return tree.map_named(lambda name, _: updates[name], grads), states

    return Transform(init, update, "partition", all(each.leafwise for each in parts.values()))
