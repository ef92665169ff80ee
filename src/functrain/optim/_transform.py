"""The `Transform` type, and chains of them."""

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
    """An update done in place: it overwrites `state`, and adds the update to `onto`, which may be `params` itself.

    Unless `ok`, it changes nothing. It reads no tensor's value on the host, and treats each row by itself.
    """

    def __call__(
        self, grads: Tree, state: Tree, params: Tree, onto: Tree, /, *, step: Tensor, key: Key, ok: Tensor
    ) -> None: ...


@dataclass(frozen=True)
class Transform:
    """`init(params) -> state` and `update(grads, state, params, *, step, key) -> (updates, state)`.

    Steps count from 1, and updates are added to the parameters. Hyperparameters may be tensors: never branch on them.
    The links of a chain share the step's key, so fold a name of your own into it before drawing.

    A cut takes state under a parameter's name to have that parameter's axes. A NamedTuple can say otherwise with a
    static method `axes()` that returns, say, `{"left": (0, 0), "rows": (..., -2, None)}`: for each dimension of a
    field's leaves, the parameter's dimension that it runs along, or None. A cut writes zeros there, unless a
    static method `fills()` gives the field a number or a function of the leaf, as in `{"left": identity_like}`.
    A static method `points()` names the fields that hold earlier parameters, which then move along with an edit.
    """

    init: Callable[[Tree], Tree]
    update: Update
    name: str = "transform"
    """The key of its state in a chain."""
    leafwise: bool = False
    """A promise that no leaf's update depends on another leaf, which lets the donated step run one leaf at a time."""
    fused: Fused | None = field(default=None, init=False, repr=False)
    """Not an argument, so that `dataclasses.replace` drops it along with the formula that it stands for."""


def require_transform(candidate: object, role: str) -> None:
    """Raises unless `candidate` is a `Transform`. `role` is what the message calls it."""
    if isinstance(candidate, Transform):
        return
    if callable(candidate):
        raise InputError(f"{role} is a function, and not a Transform. Call it, as in optim.adamw(1e-3).")
    raise InputError(
        f"{role} is a {type(candidate).__name__}, and not a Transform. Take one from functrain.optim, or wrap your "
        "own functions in Transform(init, update)."
    )


def with_kernel(transform: Transform, fused: Fused) -> Transform:
    """Give a new transform the kernel that the donated step runs in place of its formula."""
    object.__setattr__(transform, "fused", fused)
    return transform


def updated(transform: Transform, grads: Tree, state: Tree, params: Tree, step: Tensor, key: Key) -> tuple[Tree, Tree]:
    """`transform.update`, with a clear error for one that is written to another library's form."""
    try:
        found = transform.update(grads, state, params, step=step, key=key)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # the call itself was taken
            raise
        raise InputError(
            f"The update of {transform.name!r} must take (grads, state, params, *, step, key). {error}."
        ) from None
    if not (isinstance(found, tuple | list) and len(found) == 2):
        raise InputError(
            f"The update of {transform.name!r} must return (updates, state), and not a {type(found).__name__}."
        )
    return found


def no_state(params: Tree) -> Tree:
    return {}


def chain(*transforms: Transform, name: str = "chain") -> Transform:
    """Apply transforms in order. The state is a dict by their names, with `_2`, `_3`... added to repeats.

    `name` is the whole chain's, in a longer one.
    """
    links: dict[str, Transform] = {}
    for place, transform in enumerate(transforms):
        require_transform(transform, f"Link {place + 1} of the chain")
        repeats = sum(earlier.name == transform.name for earlier in transforms[:place])
        links[f"{transform.name}_{repeats + 1}" if repeats else transform.name] = transform

    def init(params: Tree) -> Tree:
        return {label: link.init(params) for label, link in links.items()}

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        states = {}
        for label, link in links.items():
            own_key = key if label == link.name or key is None else random.fold_in(key, label)
            grads, states[label] = updated(link, grads, state[label], params, step, own_key)
        return grads, states

    return Transform(init, update, name, leafwise=all(link.leafwise for link in transforms))
