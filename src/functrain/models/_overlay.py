"""Overlays, each of which changes how one matrix is computed, and the `linear` that applies them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import ClassVar

import torch
from torch import Tensor

from functrain import parallel
from functrain._runtime.paged import is_paged
from functrain.errors import InputError
from functrain.models._decoder.layers import linear
from functrain.random import Key
from functrain.tree import Params

_SCALES = (".input_step", ".block_step", ".int4_step", ".int8_step", ".fp8_step")  # stored models call a scale a step


@dataclass(frozen=True)
class Overlay:
    """Subclass it as a frozen dataclass whose fields JSON can hold, and replace what you need.

    Its leaves stand in the params beside the matrix, as `blocks.0.q.LEAF`. It is off wherever they are absent. The
    methods get them as `own`, under their short names. A stored weight that is exactly zero stays zero, so that
    masks hold, unless the class sets `keeps_zeros = False`.
    """

    quantizes: ClassVar[bool] = False
    keeps_zeros: ClassVar[bool] = True

    @property
    def axes(self) -> Mapping[str, str]:
        """Each leaf's axes, as in `{"a": "rank in", "b": "out rank"}`. `out` and `in` are the matrix's own."""
        return {}

    @property
    def frozen(self) -> tuple[str, ...]:
        """The leaves that are not trained."""
        return ()

    def init(self, weight: Tensor, key: Key) -> Params:
        """The first values of the leaves, for the (out, in) matrix `weight`."""
        return {}

    def weight(self, weight: Tensor, own: Params) -> Tensor:
        """The matrix to multiply by. An export folds this into the stored weight."""
        return weight

    def inputs(self, x: Tensor, own: Params) -> Tensor:
        """What to multiply. No export can hold a change here, apart from a quantizer's."""
        return x

    def added(self, x: Tensor, own: Params) -> Tensor | None:
        """What `weight` adds to the product with `x`, if that is quicker than forming the matrix.

        It serves where this is the matrix's only overlay, and does not keep zeros.
        """
        return None


Stack = tuple[Overlay, ...]


class Overlays:
    """A decoder's `linear` that computes each matrix through a stack of overlays."""

    def of(self, name: str) -> Stack:
        """The overlays of the matrix `name`, in the order in which they apply."""
        return ()

    def within(self, prefix: str) -> "Overlays":
        """For one block's matrices, without their prefix."""
        return self

    def active(self, params: Params, name: str) -> list[tuple[Overlay, Params]]:
        """Those that are on, each with its own leaves."""
        on = [each for each in self.of(name) if all(params.get(f"{name}.{leaf}") is not None for leaf in each.axes)]
        return [(each, {leaf: params[f"{name}.{leaf}"] for leaf in each.axes}) for each in on]

    def __call__(self, params: Params, name: str, x: Tensor) -> Tensor:
        for overlay, own in (active := self.active(params, name)):
            x = overlay.inputs(x, own)
        alone = len(active) == 1 and not overlay.keeps_zeros
        if alone and (added := overlay.added(x, own)) is not None:
            return linear(params, name, x) + added
        bias = {leaf: params[leaf] for leaf in (f"{name}.bias",) if leaf in params}
        return linear({f"{name}.weight": self.computed(params, name), **bias}, name, x)

    def computed(self, params: Params, name: str) -> Tensor:
        """The matrix that `name` multiplies by, with all of its rows."""
        stored: Tensor = parallel.whole(params[f"{name}.weight"])
        weight = stored
        for overlay, own in self.active(params, name):
            changed = overlay.weight(weight, {leaf: parallel.whole(value) for leaf, value in own.items()})
            weight = torch.where(stored == 0, weight, changed) if overlay.keeps_zeros else changed
        return weight

    @torch.no_grad()
    def weight(self, params: Params, name: str) -> Tensor:
        """`computed`, with no gradient, and sharded or paged if the stored weight is."""
        stored, weight = params[f"{name}.weight"], self.computed(params, name).detach()
        if is_paged(stored) and torch.equal(weight, stored):  # already on its grid, so no copy goes to disk
            return stored.detach()
        found: Tensor = parallel.like(weight, stored)
        return found


@dataclass(frozen=True)
class ByMatrix(Overlays):
    stacks: Mapping[str, Stack] = field(hash=False)

    def of(self, name: str) -> Stack:
        return self.stacks.get(name, ())

    def within(self, prefix: str) -> Overlays:
        return ByMatrix(
            {name.removeprefix(prefix): own for name, own in self.stacks.items() if name.startswith(prefix)}
        )


def patterns_of(name: str, overlay: Overlay, dims: list[list[str]]) -> dict[str, str]:
    """The axes of an overlay's leaves on the matrix `name`, whose own are `dims`."""
    shared = {word: f"({' '.join(dim)})" for word, dim in zip(("out", "in"), dims, strict=True)}
    return {
        f"{name}.{leaf}": " ".join(shared.get(word, f"{word}.{name}") for word in pattern.split())
        for leaf, pattern in overlay.axes.items()
    }


def require_fitting(params: Params, name: str, overlay: Overlay, own: Params) -> None:
    """Raise unless the overlay, with the leaves `own`, can join those of the matrix `name`."""
    if not isinstance(overlay, Overlay):
        raise InputError(f"{overlay!r} is not an overlay. Give an instance of a subclass of `Overlay`, not the class.")
    size_of = dict(zip(("out", "in"), params[f"{name}.weight"].shape, strict=True))
    shapes = {leaf: tuple(value.shape) for leaf, value in own.items()}
    declared = {
        leaf: tuple(
            size_of.get(word, n) for word, n in zip_longest(pattern.split(), shapes.get(leaf, ()), fillvalue="")
        )
        for leaf, pattern in overlay.axes.items()
    }
    if declared != shapes or any(len(shapes[leaf]) != len(pattern.split()) for leaf, pattern in overlay.axes.items()):
        raise InputError(
            f"{overlay} declares the `axes` {overlay.axes}. On {name}, {size_of}, its leaves are {shapes}."
        )
    if bad := [leaf for leaf, value in own.items() if not (value.is_meta or value.isfinite().all())]:
        raise InputError(f"The leaf {bad[0]} of {overlay} is not finite on {name}.")
    if taken := [leaf for leaf in own if f"{name}.{leaf}" in params or leaf == "bias"]:
        raise InputError(
            f"{name} has a leaf called {taken[0]} already. Fold that overlay in first, or use another name."
        )
    if name in ("embed", "head") and not overlay.quantizes and type(overlay).inputs is not Overlay.inputs:
        raise InputError(f"{overlay} changes a matrix's inputs, which only those inside the blocks allow.")


def matching(names: Sequence[str], globs: Collection[str]) -> list[str]:
    """The matrices that any of the globs matches. A glob that matches none is a mistake."""
    if unmatched := [glob for glob in globs if not any(fnmatchcase(name, glob) for name in names)]:
        raise InputError(f"No matrix matches {min(unmatched)!r}. They have names such as {names[0]} and embed.")
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def step_names(params: Iterable[str]) -> tuple[str, ...]:
    """The leaves that are quantizers' scales. Pass them to `make_step` as `frozen`; a bundle's `frozen` has them."""
    return tuple(name for name in params if name.endswith(_SCALES))
