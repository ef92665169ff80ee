"""Overlays, each of which changes how one matrix is computed, and the `linear` that applies them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import ClassVar

import torch
from torch import Tensor

from functrain import parallel
from functrain._runtime.paged import is_paged
from functrain.errors import InputError
from functrain.models._decoder.layers import linear
from functrain.random import Key
from functrain.tree import Params

# Stored models call a scale a step.
_SCALES = (".input_step", ".block_step", ".grid_step", ".int4_step", ".int8_step", ".fp8_step")


@dataclass(frozen=True)
class Overlay:
    """An overlay changes how one matrix is computed, as LoRA or a quantizer does.

    Subclass it as a frozen dataclass whose fields JSON can hold, and override the methods that you need.

    An overlay's leaves are stored in the params beside the matrix, as `blocks.0.q.LEAF`. The overlay is off wherever
    those leaves are absent. The methods get the leaves as `own`, keyed by `LEAF` alone. A stored weight that is exactly
    zero stays zero, so that masks hold, unless the class sets `keeps_zeros = False`.
    """

    quantizes: ClassVar[bool] = False
    keeps_zeros: ClassVar[bool] = True

    @property
    def axes(self) -> Mapping[str, str]:
        """These are the leaves' axes, as in `{"a": "rank in", "b": "out rank"}`. `out` and `in` are the matrix's."""
        return {}

    @property
    def frozen(self) -> tuple[str, ...]:
        """These leaves are not trained."""
        return ()

    def init(self, weight: Tensor, key: Key) -> Params:
        """Return the first values of the leaves, for the (out, in) matrix `weight`."""
        return {}

    def weight(self, weight: Tensor, own: Params) -> Tensor:
        """Return the matrix to multiply by. An export folds this into the stored weight."""
        return weight

    def inputs(self, x: Tensor, own: Params) -> Tensor:
        """Return the input that the matrix is applied to. Only a quantizer's change to the input can be exported."""
        return x

    def added(self, x: Tensor, own: Params) -> Tensor | None:
        """Return what this overlay adds to the matrix's output for `x`, or None to use the method `weight` instead.

        Override this if it is faster than forming the changed matrix, as it is for LoRA.

        It is called only if this is the matrix's only overlay, and `keeps_zeros` is false.
        """
        return None


Stack = tuple[Overlay, ...]


class Overlays:
    """A model calls this with `(params, name, x)` to apply a matrix through its overlays.

    This base class has none. `ByMatrix` has a stack of them for each matrix.
    """

    def of(self, name: str) -> Stack:
        """Return the overlays of the matrix `name`, in the order in which they apply."""
        return ()

    def within(self, prefix: str) -> "Overlays":
        """Return the overlays of one block's matrices, without their prefix."""
        return self

    def active(self, params: Params, name: str) -> list[tuple[Overlay, Params]]:
        """Return the overlays of a matrix that are on, each with its leaves under their short names."""
        active = []
        for overlay in self.of(name):
            if all(params.get(f"{name}.{leaf}") is not None for leaf in overlay.axes):
                active.append((overlay, {leaf: params[f"{name}.{leaf}"] for leaf in overlay.axes}))
        return active

    def __call__(self, params: Params, name: str, x: Tensor) -> Tensor:
        active = self.active(params, name)
        for overlay, leaves in active:
            x = overlay.inputs(x, leaves)
        if len(active) == 1 and not overlay.keeps_zeros:
            added = overlay.added(x, leaves)
            if added is not None:
                return linear(params, name, x) + added
        plain = {f"{name}.weight": self.computed(params, name)}
        if f"{name}.bias" in params:
            plain[f"{name}.bias"] = params[f"{name}.bias"]
        return linear(plain, name, x)

    def computed(self, params: Params, name: str) -> Tensor:
        """Return the matrix that `name` multiplies by, gathered if it is sharded and read if it is paged."""
        stored: Tensor = parallel.whole(params[f"{name}.weight"])
        weight = stored
        for overlay, leaves in self.active(params, name):
            changed = overlay.weight(weight, {leaf: parallel.whole(value) for leaf, value in leaves.items()})
            weight = torch.where(stored == 0, weight, changed) if overlay.keeps_zeros else changed
        return weight

    @torch.no_grad()
    def weight(self, params: Params, name: str) -> Tensor:
        """Return the `computed` matrix with no gradient, and sharded or paged if the stored weight is."""
        stored = params[f"{name}.weight"]
        weight = self.computed(params, name).detach()
        # The overlays change nothing, so the paged weight is reused and no copy is written to disk.
        if is_paged(stored) and torch.equal(weight, stored):
            return stored.detach()
        placed: Tensor = parallel.like(weight, stored)
        return placed


@dataclass(frozen=True)
class ByMatrix(Overlays):
    stacks: Mapping[str, Stack] = field(hash=False)

    def of(self, name: str) -> Stack:
        return self.stacks.get(name, ())

    def within(self, prefix: str) -> Overlays:
        return ByMatrix(
            {name.removeprefix(prefix): stack for name, stack in self.stacks.items() if name.startswith(prefix)}
        )


def patterns_of(name: str, overlay: Overlay, dims: list[list[str]]) -> dict[str, str]:
    """Return the axes of an overlay's leaves on the matrix `name`. `dims` has the axes of the matrix's dimensions."""
    shared = {word: f"({' '.join(dim)})" for word, dim in zip(("out", "in"), dims, strict=True)}
    return {
        f"{name}.{leaf}": " ".join(shared.get(word, f"{word}.{name}") for word in pattern.split())
        for leaf, pattern in overlay.axes.items()
    }


def require_compatible(params: Params, name: str, overlay: Overlay, leaves: Params) -> None:
    """Raise unless the overlay, with these `leaves`, can join those of the matrix `name`."""
    if not isinstance(overlay, Overlay):
        raise InputError(f"{overlay!r} is not an overlay. Give an instance of a subclass of `Overlay`, not the class.")
    size_of = dict(zip(("out", "in"), params[f"{name}.weight"].shape, strict=True))
    shapes = {leaf: tuple(value.shape) for leaf, value in leaves.items()}

    def has_declared_shape(leaf: str) -> bool:
        axes = overlay.axes[leaf].split()
        if len(axes) != len(shapes[leaf]):
            return False
        return all(size == size_of.get(axis, size) for axis, size in zip(axes, shapes[leaf], strict=True))

    if shapes.keys() != overlay.axes.keys() or not all(map(has_declared_shape, shapes)):
        raise InputError(
            f"{overlay} declares the `axes` {overlay.axes}. On {name}, {size_of}, its leaves are {shapes}."
        )
    if not_finite := [leaf for leaf, value in leaves.items() if not (value.is_meta or value.isfinite().all())]:
        raise InputError(f"The leaf {not_finite[0]} of {overlay} is not finite on {name}.")
    if taken := [leaf for leaf in leaves if f"{name}.{leaf}" in params or leaf == "bias"]:
        raise InputError(
            f"{name} has a leaf called {taken[0]} already. Fold that overlay in first, or use another name."
        )
    if name in ("embed", "head") and not overlay.quantizes and type(overlay).inputs is not Overlay.inputs:
        raise InputError(f"{overlay} changes the inputs of {name}. On embed and head, only a quantizer may do that.")


def matching(names: Sequence[str], globs: Collection[str]) -> list[str]:
    """Return the matrices that any of the globs matches. A glob that matches none is a mistake."""
    if unmatched := [glob for glob in globs if not any(fnmatchcase(name, glob) for name in names)]:
        raise InputError(f"No matrix matches {min(unmatched)!r}. They have names such as {names[0]} and embed.")
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def step_names(params: Iterable[str]) -> tuple[str, ...]:
    """Return the leaves that are quantizers' scales, to freeze in `make_step`. A bundle's `frozen` has them."""
    return tuple(name for name in params if name.endswith(_SCALES))
