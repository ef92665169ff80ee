"""What a pass is, and what it works on."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from functrain.errors import InputError, require_among
from functrain.models import Branch, Group, Model
from functrain.models._overlay import Overlay, require_compatible
from functrain.passes._statistics import Statistics
from functrain.quant._format import with_overlays
from functrain.tree import Params


@dataclass(frozen=True, repr=False)
class Site:
    """A site is a group of matrices that share an input, with all that a pass needs to change them.

    A site is never changed in place: the `with_` methods return a new one. The tensors of the site's block are whole,
    even if the model is sharded or paged.
    """

    model: Model
    params: Params
    """These are the current params of the whole model. A pass may change only the leaves of this site's block."""
    masks: Params
    branch: Branch | None
    """This is how the matrices are wired. Outside of the decoder it is known only for MLPs, so prefer `group`."""
    matrices: tuple[str, ...]
    aim: Tensor
    """These are the dense target weights, which the compressed `weight` should approximate.

    At first they equal `weight`. After a refit they are the dense least-squares solution.
    """
    observe: Callable[[], Statistics]
    notes: Params = field(default_factory=dict)
    before_cut: Callable[[], Statistics] | None = None
    """After a cut, this gives the remaining channels' statistics, whose target is the writer's earlier output."""
    expert: int | None = None
    """In a MoE layer each expert has sites of its own, whose params and masks hold its rows alone, as a dense MLP's."""

    @property
    def group(self) -> Group:
        """This is what the model says of the matrices."""
        group = self.model.group_of(self.matrices[0])
        if self.expert is not None and not group.writes_residual:
            # The norm feeds the router and all experts, so no expert may fold a scale into it.
            return group._replace(folds_into=None)
        return group

    @property
    def statistics(self) -> Statistics:
        """These are the statistics of the matrices' input in the model as compressed so far, computed on first use."""
        return self.observe()

    @property
    def weight(self) -> Tensor:
        """This is the site's matrices with their overlays applied, stacked into one matrix of (outputs, inputs)."""
        return torch.cat([self.model.overlays.weight(self.params, name) for name in self.matrices])

    @property
    def heights(self) -> list[int]:
        """Each matrix has so many rows of `weight`."""
        return [len(self.params[f"{name}.weight"]) for name in self.matrices]

    @property
    def live(self) -> Tensor:
        """These flag the entries of `weight` that are neither masked nor zero."""
        leaves = [f"{name}.weight" for name in self.matrices]
        return torch.cat([self.masks.get(leaf, True) & (self.params[leaf] != 0) for leaf in leaves])

    def with_weight(self, weight: Tensor, live: Tensor | None = None) -> "Site":
        """Return the site with this stacked `weight`. The flags `live` become masks, which zero the rest."""
        if overlaid := [name for name in self.matrices if self.model.overlays.active(self.params, name)]:
            raise InputError(
                f"A pass sets the weights of {overlaid[0]}, which has an overlay. Put that pass before the one that "
                "adds it, or first call `overlays.fold` or `quant.unquantized`."
            )
        if weight.shape != self.aim.shape or not torch.stack(weight.aminmax()).isfinite().all():
            raise InputError(f"A pass gave {self.matrices[0]} weights that are not finite, or not {self.aim.shape}.")
        leaves = [f"{name}.weight" for name in self.matrices]
        masks = dict(self.masks)
        if live is not None:
            for leaf, flags in zip(leaves, live.split(self.heights), strict=True):
                masks[leaf] = flags & masks.get(leaf, True)
        params = dict(self.params)
        for leaf, matrix in zip(leaves, weight.to(self.aim.dtype).split(self.heights), strict=True):
            params[leaf] = torch.where(masks[leaf], matrix, 0) if leaf in masks else matrix.clone()
        return replace(self, params=params, masks=masks)

    def with_leaves(self, leaves: Params) -> "Site":
        """Return the site with new values for leaves of the block, such as a bias or a norm weight, by full name."""
        if unknown := leaves.keys() - self.params.keys():
            known = ", ".join(name for name in self.params if name.startswith(f"{self.matrices[0]}."))
            raise InputError(f"The model has no leaf {min(unknown)}. Of {self.matrices[0]} it has {known}.")
        return replace(self, params=self.params | leaves)

    def with_overlay(self, name: str, overlay: Overlay, own: Params) -> "Site":
        """Return the site with `overlay` on top of the matrix `name`. `own` has its leaves, under their short names."""
        require_among("matrix of this site", name, self.matrices)
        require_compatible(self.params, name, overlay, own)
        stacks = self.model.overlaid(self.params)
        model = with_overlays(self.model, stacks | {name: (*stacks.get(name, ()), overlay)})
        return replace(self, model=model, params=self.params | {f"{name}.{leaf}": x for leaf, x in own.items()})

    def with_notes(self, notes: Mapping[str, Tensor]) -> "Site":
        """Return the site with these `notes` added. `by_block` yields the notes, and restores them on a resume."""
        return replace(self, notes={**self.notes, **notes})


def branch_at(site: Site) -> Branch:
    """Return the site's branch, for work that only the decoder allows."""
    if site.branch is None:
        raise InputError(f"This pass needs functrain's decoder, and the model is a {type(site.model).__name__}.")
    return site.branch


class Pass(NamedTuple):
    """A pass is a function from a site to a site, with a list of what it `needs` beyond `statistics.squares`.

    A plain function can be used as a pass, and then gets the default `needs`.

    - `"gram"` and `"ranges"` are those of `Statistics`.
    - `"source"` runs the original model beside the compressed one, for `cross`.
    - `"weighted"` divides each token's part in a writer's sums by the mean square of the original's residual stream,
      since a few tokens have huge activations and would dominate the sums.
    - `"held_out"` also gives the sums of every fourth window apart.
    - `"head"` has the driver refit the head at the end, if the residual stream was cut.
    - `"tables"` adds the sites `embed` and `head` before the blocks, for this pass alone. Their statistics are those of
      the head's inputs in the original model.

    A run resumes only if the `name` of each pass matches the saved one, so the name should include the settings.
    """

    apply: Callable[[Site], Site]
    needs: Collection[str] = ("gram", "ranges")
    name: str = ""


NEEDS = ("gram", "ranges", "source", "weighted", "held_out", "head", "tables")
Passes = Sequence[Pass | Callable[[Site], Site]]


def as_passes(given: Passes | Pass) -> list[Pass]:
    """Return each function as a `Pass` with a name, and check its needs."""
    listed: Passes = [given] if isinstance(given, Pass) or callable(given) else given
    passes = []
    for step in listed:
        apply, needs, name = step if isinstance(step, Pass) else Pass(step)
        if inspect.signature(apply).return_annotation is Pass:
            raise InputError(f"{name_of(apply)} makes a pass, and is not one. Call it.")
        if isinstance(needs, str):
            needs = [needs]
        for need in needs:
            require_among("need of a pass", need, NEEDS)
        passes.append(Pass(apply, needs, name or name_of(apply)))
    return passes


def name_of(fn: object) -> str:
    """Return a function's name with the numbers and strings that are bound to it, as in a closure or a `partial`.

    A run with other settings then has other names, and cannot resume from the same folder.
    """
    if isinstance(fn, partial):
        name = name_of(fn.func)
        held = [*fn.args, *fn.keywords.values()]
    elif inspect.isfunction(fn):
        name = fn.__name__
        held = [*inspect.getclosurevars(fn).nonlocals.values(), *(fn.__defaults__ or ())]
    else:
        name = type(fn).__name__
        held = list(getattr(fn, "__dict__", {}).values())
    settings = [repr(value) for value in held if isinstance(value, int | float | str)]
    return f"{name}({', '.join(settings)})"
