"""A mixture's site as one site for each expert, with the statistics of that expert's own tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.models._decoder.experts import apart, stacked_dims, tokens_of
from functrain.passes._site import Site
from functrain.passes._statistics import Statistics
from functrain.quant._folding import rounded_in
from functrain.tree import Params

_BORROWED = 256  # tokens


class Rows(NamedTuple):
    """One batch at a mixture."""

    x: Tensor
    gates: Tensor
    wanted: Tensor | None
    """At the readers, the source's `x`. At the writer, the sum that the experts should give."""
    weights: Tensor | None
    held: Tensor | None


@dataclass
class ByExpert:
    """Takes each expert's statistics when a pass reads them.

    A token counts by its squared gate. Each writer in turn aims at what the experts' sum still lacks on its tokens.
    """

    site: Site
    rows: Callable[[], list[Rows]]
    fresh: Callable[[], Statistics]
    finish: Callable[[Statistics, int], None]
    """Gets the finished statistics and their expert."""
    starved: dict[tuple[str, int], bool]
    _changes: list[tuple[Site, bool]] = field(default_factory=list)
    _latest: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    def observe(self, expert: int) -> Statistics:
        branch, found = self.site.branch, self.fresh()
        self._take_in_changes()
        width = self.site.aim.shape[1]
        few = self._counts[expert] < width
        self.starved[branch.router, expert] = few or self.starved.get((branch.router, expert), False)

        def add(
            rows: Rows, places: Tensor, gates: Tensor, made: tuple[Tensor, Tensor] | None, borrowed: bool = False
        ) -> None:
            x, y = rows.x[places], None if rows.wanted is None else rows.wanted[places]
            if self._is_writer and y is not None:
                x, output = made or self._through(expert, x)
                y = output + y / gates[:, None] * (not borrowed)
            elif self._is_writer:
                x = self.site.model.mix(self._own[expert], branch, x)
            weights = gates.square() if rows.weights is None else gates.square() * rows.weights[places]
            found.add(x, y, weights, None if rows.held is None else rows.held[places] & (not borrowed))

        made = self._made(expert) if self._aims_at_the_sum else [None] * len(self._batches)
        for rows, places, own in zip(self._batches, self._places, made, strict=True):
            add(rows, places[expert], rows.gates[places[expert], expert].clamp(min=1e-6), own)
        if few:  # other tokens stand in, with little weight, or it would be taken for dead
            rows = self._batches[0]
            first = torch.arange(min(_BORROWED, len(rows.x)), device=rows.x.device)
            add(rows, first, rows.x.new_full(first.shape, 1 / rows.gates.shape[1]), None, borrowed=True)
        found.sum_over_ranks()
        self.finish(found, expert)
        return found

    def changed(self, site: Site, readers_too: bool) -> None:
        if self._is_writer:
            self._changes.append((site, readers_too))

    @property
    def _is_writer(self) -> bool:
        return self.site.matrices == (self.site.branch.writer,)

    @property
    def _aims_at_the_sum(self) -> bool:
        """Only then are the experts' outputs needed."""
        return self._is_writer and self._batches[0].wanted is not None

    @cached_property
    def _params(self) -> Params:
        return rounded_in(self.site.model, self.site.params, self.site.branch)

    @cached_property
    def _own(self) -> list[Params]:
        return self.site.model.experts(self._params, self.site.branch)

    @cached_property
    def _batches(self) -> list[Rows]:
        """At the writer, `wanted` becomes what is lacking."""
        site, found = self.site, self.rows()
        for rows in found if self._is_writer else ():
            if rows.wanted is not None:
                rows.wanted.sub_(site.model.mixture(self._params, site.branch, rows.x))
        return found

    @cached_property
    def _places(self) -> list[Sequence[Tensor]]:
        return [tokens_of(rows.gates) for rows in self._batches]

    @cached_property
    def _counts(self) -> list[int]:
        counts: list[int] = parallel.total(sum((rows.gates != 0).sum(0) for rows in self._batches)).tolist()
        return counts

    def _through(self, expert: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """The channels and the output of the expert as it was."""
        model, branch, own = self.site.model, self.site.branch, self._own[expert]
        return (channels := model.mix(own, branch, x)), model.linear(own, branch.writer, channels)

    def _made(self, expert: int) -> list[tuple[Tensor, Tensor]]:
        """`_through` on its tokens of each batch. The latest expert's serve again once it has changed."""
        if expert not in self._latest:
            pairs = zip(self._batches, self._places, strict=True)
            self._latest = {expert: [self._through(expert, rows.x[places[expert]]) for rows, places in pairs]}
        return self._latest[expert]

    def _take_in_changes(self) -> None:
        changes, self._changes, branch = self._changes, [], self.site.branch
        for site, readers_too in changes if self._aims_at_the_sum else ():
            expert, params = site.expert, rounded_in(site.model, site.params, branch)
            assert expert is not None
            for rows, places, (channels, old) in zip(self._batches, self._places, self._made(expert), strict=True):
                if rows.wanted is not None and len(own := places[expert]):
                    x = site.model.mix(params, branch, rows.x[own]) if readers_too else channels
                    change = old - site.model.linear(params, branch.writer, x)
                    rows.wanted.index_add_(0, own, change * rows.gates[own, expert, None])


def through_experts(site: Site, apply: Callable[[Site], Site], seen: ByExpert) -> Site:
    """The mixture's site, after `apply` at each expert's."""
    branch, leaves = site.branch, site.model.experts(site.params, site.branch)
    names, count = (*branch.readers, branch.writer), len(leaves)
    # The norm feeds the router and all experts, so no expert may fold a scale into it.
    dense, masks, done = branch._replace(router="", norm=""), apart(site.model.overlays, names, site.masks, count), []
    for expert in range(count):
        own = replace(
            site,
            params=site.params | leaves[expert],
            masks=site.masks | masks[expert],
            branch=dense,
            expert=expert,
            observe=cache(partial(seen.observe, expert)),
        )
        own = apply(replace(own, aim=own.weight))
        new = [name for name, leaf in leaves[expert].items() if own.params[name] is not leaf]
        if new or own.model is not site.model:
            seen.changed(own, readers_too=any(not name.startswith(f"{branch.writer}.") for name in new))
        done.append(replace(own, aim=site.aim, observe=site.observe, before_cut=None))  # which frees its statistics
    model = done[0].model
    if any(own.model.overlaid(own.params) != model.overlaid(done[0].params) for own in done if own.model is not model):
        raise InputError(f"A pass gave the experts of {names[0]} different overlays. They need the same ones.")
    dims = stacked_dims(model.overlays, names, done[0].params)
    scales = {f"{n}.{leaf}" for n in names for each in model.overlays.of(n) if each.quantizes for leaf in each.axes}

    def joined(name: str) -> Tensor:
        parts, before = [own.params[name] for own in done], site.params.get(name)
        if before is not None and all(x is own.get(name, before) for x, own in zip(parts, leaves, strict=True)):
            return before
        if (dim := dims.get(name)) is not None:
            return torch.cat(parts, dim)
        if name not in scales and not all(torch.equal(part, parts[0]) for part in parts):
            raise InputError(f"A pass gave each expert its own {name}, which they share.")
        return torch.stack(parts).amax(0)  # the scale that covers them all

    def joined_mask(name: str) -> Tensor:
        if name not in dims:
            return site.masks[name]
        return torch.cat([own.masks.get(name, torch.ones_like(own.params[name], dtype=torch.bool)) for own in done])

    noted = {name: torch.stack([own.notes[name] for own in done if name in own.notes]) for name in done[0].notes}
    return replace(
        site,
        model=model,
        params={name: joined(name) for name in done[0].params},
        masks={name: joined_mask(name) for name in dict.fromkeys(name for own in done for name in own.masks)},
        notes={name: x.double().mean().to(x.dtype) if x.ndim == 1 else x for name, x in noted.items()},
    )
