"""This module defines the `Transform` type, and chains transforms together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from functrain import random
from functrain.errors import InputError
from functrain.random import Key
from functrain.tree import Tree


class Update(Protocol):
    def __call__(self, grads: Tree, state: Tree, params: Tree, /, *, step: Tensor, key: Key) -> tuple[Tree, Tree]: ...


class Fused(Protocol):
    """A fused kernel works in place. It overwrites `state`, and adds the update to `onto`, which may be `params`.

    If `ok` is false, it changes nothing. It never makes the host wait for a GPU. It treats each row by itself, so each
    rank can run it on its own shards.
    """

    def __call__(
        self, grads: Tree, state: Tree, params: Tree, onto: Tree, /, *, step: Tensor, key: Key, ok: Tensor
    ) -> None: ...


@dataclass(frozen=True)
class Transform:
    """A transform is a pair of pure functions that turn gradients into updates.

        init(params) -> state
        update(grads, state, params, *, step, key) -> (updates, state)

    Steps count from 1, and updates are added to the parameters. Hyperparameters may be tensors: never branch on them.
    The links of a chain share the step's key, so fold a name of your own into it before drawing.

    When units are pruned, state that is stored under a parameter's name is assumed to have that parameter's axes, and
    its removed entries are set to zero. A NamedTuple in the state can declare otherwise, with these static methods:

    - `axes()` gives, for each dimension of a field's leaves, the parameter's dimension that it runs along, or None.
      In `{"left": (0, 0)}`, both dimensions follow the parameter's rows. In `{"rows": (..., -2, None)}`, the leading
      dimensions are the parameter's own, the next follows its rows, and the last follows none.
    - `fills()` gives what a field's removed entries are set to in place of zero. That is a number, or a function of the
      leaf, as in `{"left": identity_like}`.
    - `points()` names the fields that hold earlier parameters. What an edit adds to the parameters is added to them.
    """

    init: Callable[[Tree], Tree]
    update: Update
    name: str = "transform"
    """A chain keeps the transform's state under this key."""
    leafwise: bool = False
    """This promises that no leaf's update depends on another leaf, so the donated step can run one leaf at a time."""
    fused: Fused | None = field(default=None, init=False, repr=False)
    """The donated step runs this kernel in place of `update`.

    The field is not an argument of the constructor, so a copy made by `dataclasses.replace` has no kernel.
    """


def require_transform(candidate: object, role: str) -> None:
    """Raise unless `candidate` is a `Transform`. `role` is what the message calls it."""
    if isinstance(candidate, Transform):
        return
    if callable(candidate):
        raise InputError(f"{role} is a function, and not a Transform. Call it, as in optim.adamw(1e-3).")
    raise InputError(
        f"{role} is a {type(candidate).__name__}, and not a Transform. Take one from functrain.optim, or wrap your "
        "own functions in Transform(init, update)."
    )


def attach_kernel(transform: Transform, fused: Fused) -> Transform:
    """Set the kernel that the donated step runs. This changes `transform` itself, so pass one that was just built."""
    object.__setattr__(transform, "fused", fused)
    return transform


def checked_update(
    transform: Transform, grads: Tree, state: Tree, params: Tree, step: Tensor, key: Key
) -> tuple[Tree, Tree]:
    """Call `transform.update`, and raise a clear error if it has the signature of another library."""
    try:
        result = transform.update(grads, state, params, step=step, key=key)
    except TypeError as error:
        raised_inside_update = error.__traceback__ and error.__traceback__.tb_next
        if raised_inside_update:
            raise
        raise InputError(
            f"The update of {transform.name!r} must take (grads, state, params, *, step, key). {error}."
        ) from None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError(
            f"The update of {transform.name!r} must return (updates, state), and not a {type(result).__name__}."
        )
    return result


def no_state(params: Tree) -> Tree:
    """This is the `init` of a transform that keeps no state."""
    return {}


def chain(*transforms: Transform, name: str = "chain") -> Transform:
    """Apply `transforms` in order, each to the output of the one before.

    The state is a dict keyed by the transforms' names, with `_2`, `_3` and so on added to a name that repeats. `name`
    is the name of the chain itself, which is its key if it is nested in another chain.
    """
    links: dict[str, Transform] = {}
    for index, transform in enumerate(transforms):
        require_transform(transform, f"Link {index + 1} of the chain")
        label = transform.name
        number = 1
        while label in links:
            number += 1
            label = f"{transform.name}_{number}"
        links[label] = transform

    def init(params: Tree) -> Tree:
        return {label: link.init(params) for label, link in links.items()}

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        new_state = {}
        for label, link in links.items():
            # A repeated link gets a key of its own, or it would repeat the first one's draws.
            is_repeat = label != link.name
            link_key = random.fold_in(key, label) if is_repeat and key is not None else key
            grads, new_state[label] = checked_update(link, grads, state[label], params, step, link_key)
        return grads, new_state

    return Transform(init, update, name, leafwise=all(link.leafwise for link in transforms))
