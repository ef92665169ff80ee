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
from functrain.models._overlay import Overlay, require_fitting
from functrain.passes._statistics import Statistics
from functrain.quant._format import with_overlays
from functrain.tree import Params


@dataclass(frozen=True, repr=False)
class Site:
    """A site is a group of matrices that share an input, with all that a pass needs to change them.

    It is never changed in place. The `with_` methods give a new one. All of its block's tensors have all their rows.
    """

    model: Model
    params: Params
    """The whole model's, as they are by now. A pass may change those of this block."""
    masks: Params
    branch: Branch | None
    """This is how the decoder wires the matrices. Other models have none, so prefer `group`."""
    matrices: tuple[str, ...]
    aim: Tensor
    """The dense weights that `weight` stands for: at first its own, and after a refit the best ones."""
    observe: Callable[[], Statistics]
    notes: Params = field(default_factory=dict)
    before_cut: Callable[[], Statistics] | None = None
    """After a cut: the statistics of the remaining channels, with the writer's outputs before the cut as their aim."""
    expert: int | None = None
    """In a mixture each expert has sites of its own, whose params and masks hold its rows alone, as a dense MLP's."""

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
        """Of the matrices' input on the windows, behind all that has been changed. They are taken when first read."""
        return self.observe()

    @property
    def weight(self) -> Tensor:
        """The matrices as they compute, overlays included, stacked into one of (outputs, inputs)."""
        return torch.cat([self.model.overlays.weight(self.params, name) for name in self.matrices])

    @property
    def heights(self) -> list[int]:
        """How many rows of `weight` each matrix has."""
        return [len(self.params[f"{name}.weight"]) for name in self.matrices]

    @property
    def live(self) -> Tensor:
        """Flags for the entries of `weight` that are neither masked nor zero."""
        return torch.cat(
            [self.masks.get(f"{n}.weight", True) & (self.params[f"{n}.weight"] != 0) for n in self.matrices]
        )

    def with_weight(self, weight: Tensor, live: Tensor | None = None) -> "Site":
        """With this stacked `weight`. The flags `live` become the masks. Whatever is masked is set to zero."""
        if overlaid := [name for name in self.matrices if self.model.overlays.active(self.params, name)]:
            raise InputError(
                f"A pass sets the weights of {overlaid[0]}, which has an overlay. Put that pass before the one that "
                "adds it, or first call `overlays.fold` or `quant.unquantized`."
            )
        if weight.shape != self.aim.shape or not torch.stack(weight.aminmax()).isfinite().all():
            raise InputError(f"A pass gave {self.matrices[0]} weights that are not finite, or not {self.aim.shape}.")
        leaves, params, masks = [f"{name}.weight" for name in self.matrices], dict(self.params), dict(self.masks)
        for leaf, own in zip(leaves, live.split(self.heights), strict=True) if live is not None else ():
            masks[leaf] = own & masks.get(leaf, True)
        for leaf, own in zip(leaves, weight.to(self.aim.dtype).split(self.heights), strict=True):
            params[leaf] = torch.where(masks[leaf], own, 0) if leaf in masks else own.clone()
        return replace(self, params=params, masks=masks)

    def with_leaves(self, leaves: Params) -> "Site":
        """With new values for these leaves of the block, such as a bias or a norm's gain, under their full names."""
        if unknown := leaves.keys() - self.params.keys():
            known = ", ".join(name for name in self.params if name.startswith(f"{self.matrices[0]}."))
            raise InputError(f"The model has no leaf {min(unknown)}. Of {self.matrices[0]} it has {known}.")
        return replace(self, params=self.params | leaves)

    def with_overlay(self, name: str, overlay: Overlay, own: Params) -> "Site":
        """With `overlay` on top of the matrix `name`. `own` has its leaves, under their short names."""
        require_among("matrix of this site", name, self.matrices)
        require_fitting(self.params, name, overlay, own)
        stacks = self.model.overlaid(self.params)
        model = with_overlays(self.model, stacks | {name: (*stacks.get(name, ()), overlay)})
        return replace(self, model=model, params=self.params | {f"{name}.{leaf}": x for leaf, x in own.items()})

    def with_notes(self, notes: Mapping[str, Tensor]) -> "Site":
        """With figures that `by_block` hands out, also after a resume."""
        return replace(self, notes={**self.notes, **notes})


def branch_at(site: Site) -> Branch:
    """Return the site's branch, for work that only the decoder allows."""
    if site.branch is None:
        raise InputError(f"This pass needs functrain's decoder, and the model is a {type(site.model).__name__}.")
    return site.branch


class Pass(NamedTuple):
    """A function of a site, with what it needs beyond `statistics.squares`. A bare function gets the default.

    `"gram"` and `"ranges"` are those of `Statistics`. `"source"` runs the unchanged model beside ours, for `cross`.
    `"weighted"` divides each token's part in a writer's sums by the mean square of the source's stream, since a few
    tokens are huge. `"held_out"` also gives the sums of every fourth window apart. `"head"` has the driver refit the
    head at the end, if the residual stream was cut. `"tables"` adds the sites `embed` and `head` before the blocks, for
    this pass alone. Their statistics are those of the head's inputs in the source.

    `name` tells a stopped run's passes from others, so it should include the settings.
    """

    apply: Callable[[Site], Site]
    needs: Collection[str] = ("gram", "ranges")
    name: str = ""


NEEDS = ("gram", "ranges", "source", "weighted", "held_out", "head", "tables")
Passes = Sequence[Pass | Callable[[Site], Site]]


def as_passes(given: Passes | Pass) -> list[Pass]:
    """Each with a name, and with its needs checked."""
    found = []
    for each in [given] if isinstance(given, Pass) or callable(given) else given:
        apply, needs, name = each if isinstance(each, Pass) else Pass(each)
        if inspect.signature(apply).return_annotation is Pass:
            raise InputError(f"{name_of(apply)} makes a pass, and is not one. Call it.")
        found.append(Pass(apply, [needs] if isinstance(needs, str) else needs, name or name_of(apply)))
        for need in found[-1].needs:
            require_among("need of a pass", need, NEEDS)
    return found


def name_of(fn: object) -> str:
    """With the numbers that it holds, so that other settings do not resume the same folder."""
    if isinstance(fn, partial):
        name, held = name_of(fn.func), [*fn.args, *fn.keywords.values()]
    elif inspect.isfunction(fn):
        name, held = fn.__name__, [*inspect.getclosurevars(fn).nonlocals.values(), *(fn.__defaults__ or ())]
    else:
        name, held = type(fn).__name__, list(getattr(fn, "__dict__", {}).values())
    return f"{name}({', '.join(repr(x) for x in held if isinstance(x, int | float | str))})"
