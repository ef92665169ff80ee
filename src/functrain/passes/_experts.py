"""A MoE layer's site becomes one site for each expert, with the statistics of that expert's own tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.models import Model
from functrain.models._decoder.experts import apart, stacked_dims, tokens_of
from functrain.passes._site import Site, branch_at
from functrain.passes._statistics import Statistics
from functrain.quant._folding import with_matrices_rounded
from functrain.tree import Params

_BORROWED_TOKENS = 256


class Rows(NamedTuple):
    """This is one batch at a MoE layer."""

    x: Tensor
    gates: Tensor
    """These are the router's weights, as (tokens, experts). They are zero where a token is not routed."""
    target: Tensor | None
    """At the `gate` and `up` projections, this is the original model's `x`.

    At the `down` projection, it is the target for the gated sum of the experts' outputs. `ByExpert` overwrites it with
    the remaining error, which is that target minus the present sum.
    """
    token_weights: Tensor | None
    held: Tensor | None


class _Forward(NamedTuple):
    """These are an expert's hidden activations and its output on some tokens, before a pass changed it."""

    channels: Tensor
    output: Tensor


class ByExpert:
    """This computes the statistics of each expert of a MoE layer, when a pass first reads them.

    Each token is weighted by its squared gate. The experts' down matrices (writers) are fitted one after another. Each
    one is fitted to correct the error on its own tokens, which is the target minus the gated sum of all experts.

    `read_rows` returns the batches, and `fresh` returns empty statistics. `finish` is called with the finished
    statistics and the expert's index. The dict `starved` records, by router and expert, whether the expert saw fewer
    tokens than the matrices have inputs.
    """

    def __init__(
        self,
        site: Site,
        read_rows: Callable[[], list[Rows]],
        fresh: Callable[[], Statistics],
        finish: Callable[[Statistics, int], None],
        starved: dict[tuple[str, int], bool],
    ) -> None:
        self._site = site
        self._model = site.model
        self._branch = branch_at(site)
        self._is_writer = site.group.writes_residual
        self._read_rows = read_rows
        self._fresh = fresh
        self._finish = finish
        self._starved = starved
        self._changes: list[tuple[Site, bool]] = []
        self._latest_forwards: dict[int, list[_Forward]] = {}

    def observe(self, expert: int) -> Statistics:
        self._update_errors()
        is_starved = self._token_counts[expert] < self._site.aim.shape[1]
        key = (self._branch.router, expert)
        self._starved[key] = is_starved or self._starved.get(key, False)

        statistics = self._fresh()
        for number, rows in enumerate(self._batches):
            places = self._places[number][expert]
            gates = rows.gates[places, expert].clamp(min=1e-6)
            forward = self._forwards(expert)[number] if self._fits_the_sum else None
            self._add(statistics, expert, rows, places, gates, forward)
        # An expert with too few tokens also gets the first tokens of the first batch, with a small weight. Otherwise
        # channels that its own tokens never activated would look dead.
        if is_starved:
            rows = self._batches[0]
            places = torch.arange(min(_BORROWED_TOKENS, len(rows.x)), device=rows.x.device)
            gates = rows.x.new_full(places.shape, 1 / rows.gates.shape[1])
            forward = self._forward(expert, rows.x[places]) if self._fits_the_sum else None
            self._add(statistics, expert, rows, places, gates, forward, borrowed=True)
        statistics.sum_over_ranks()
        self._finish(statistics, expert)
        return statistics

    def note_change(self, site: Site, readers_too: bool) -> None:
        """Remember that an expert has changed, since the later ones must be fitted to the new sum."""
        if self._is_writer:
            self._changes.append((site, readers_too))

    def _add(
        self,
        statistics: Statistics,
        expert: int,
        rows: Rows,
        places: Tensor,
        gates: Tensor,
        forward: _Forward | None,
        borrowed: bool = False,
    ) -> None:
        """Add the tokens at `places`. A `borrowed` token's target is the expert's old output, and none is held out."""
        x = rows.x[places]
        y = None if rows.target is None else rows.target[places]
        if forward and y is not None:
            x = forward.channels
            y = forward.output if borrowed else forward.output + y / gates[:, None]
            y = y - self._experts[expert].get(f"{self._branch.writer}.bias", 0)
        elif self._is_writer:
            x = self._model.mix(self._experts[expert], self._branch, x)
        weights = gates.square()
        if rows.token_weights is not None:
            weights = weights * rows.token_weights[places]
        held = None if rows.held is None else rows.held[places]
        if borrowed and held is not None:
            held = torch.zeros_like(held)
        statistics.add(x, y, weights, held)

    @property
    def _fits_the_sum(self) -> bool:
        """Tell whether the site is a writer with a target. The experts' outputs are needed only in that case."""
        return self._is_writer and self._batches[0].target is not None

    @cached_property
    def _params(self) -> Params:
        return with_matrices_rounded(self._model, self._site.params, self._branch.matrices)

    @cached_property
    def _experts(self) -> list[Params]:
        return self._model.experts(self._params, self._branch)

    @cached_property
    def _batches(self) -> list[Rows]:
        """Read the batches. At the writer, subtract the experts' gated sum from each `target` to get the error."""
        batches = self._read_rows()
        for rows in batches:
            if self._is_writer and rows.target is not None:
                rows.target.sub_(self._model.gated_sum(self._params, self._branch, rows.x, rows.gates))
        return batches

    @cached_property
    def _places(self) -> list[Sequence[Tensor]]:
        """These are the places of each expert's tokens, for each batch."""
        return [tokens_of(rows.gates) for rows in self._batches]

    @cached_property
    def _token_counts(self) -> list[int]:
        counts: list[int] = parallel.total(sum((rows.gates != 0).sum(0) for rows in self._batches)).tolist()
        return counts

    def _forward(self, expert: int, x: Tensor) -> _Forward:
        leaves = self._experts[expert]
        channels = self._model.mix(leaves, self._branch, x)
        return _Forward(channels, self._model.linear(leaves, self._branch.writer, channels))

    def _forwards(self, expert: int) -> list[_Forward]:
        """Run an expert on its tokens of each batch.

        The latest expert's results are cached, since `_update_errors` needs its old outputs after it has changed.
        """
        if expert not in self._latest_forwards:
            batches = zip(self._batches, self._places, strict=True)
            self._latest_forwards = {
                expert: [self._forward(expert, rows.x[places[expert]]) for rows, places in batches]
            }
        return self._latest_forwards[expert]

    def _update_errors(self) -> None:
        """Update the errors for the experts that have changed since the last call."""
        changes = self._changes
        self._changes = []
        if not self._fits_the_sum:
            return
        branch = self._branch
        for site, readers_too in changes:
            expert = site.expert
            assert expert is not None
            model = site.model
            params = with_matrices_rounded(model, site.params, branch.matrices)
            for rows, by_expert, old in zip(self._batches, self._places, self._forwards(expert), strict=True):
                places = by_expert[expert]
                if rows.target is None or not len(places):
                    continue
                channels = model.mix(params, branch, rows.x[places]) if readers_too else old.channels
                change = old.output - model.linear(params, branch.writer, channels)
                rows.target.index_add_(0, places, change * rows.gates[places, expert, None])


def through_experts(site: Site, apply: Callable[[Site], Site], by_expert: ByExpert) -> Site:
    """Return the MoE layer's site, after `apply` at the site of each expert."""
    branch = branch_at(site)
    expert_leaves = site.model.experts(site.params, branch)
    expert_masks = apart(site.model.overlays, branch.matrices, site.masks, len(expert_leaves))
    results = []
    for expert, leaves in enumerate(expert_leaves):
        start = replace(
            site,
            params=site.params | leaves,
            masks=site.masks | expert_masks[expert],
            branch=branch._replace(router="", norm=""),  # the norm belongs to no one expert
            expert=expert,
            observe=cache(partial(by_expert.observe, expert)),
        )
        # `aim` is the matrix that a pass approximates. It starts as this expert's weight.
        result = apply(replace(start, aim=start.weight))
        replaced = [name for name, leaf in leaves.items() if result.params[name] is not leaf]
        if replaced or result.model is not site.model:
            by_expert.note_change(
                result, readers_too=any(not name.startswith(f"{branch.writer}.") for name in replaced)
            )
        # This lets go of the expert's statistics.
        results.append(replace(result, aim=site.aim, observe=site.observe, before_cut=None))
        del start, result
    return _joined(site, expert_leaves, results)


def _joined(site: Site, expert_leaves: Sequence[Params], results: Sequence[Site]) -> Site:
    """Stack the experts' sites into one again. `expert_leaves` are what each of them started with."""
    names = branch_at(site).matrices
    first = results[0]
    model = first.model
    for result in results:
        if result.model is not model and result.model.overlaid(result.params) != model.overlaid(first.params):
            raise InputError(f"A pass gave the experts of {names[0]} different overlays. They need the same ones.")
    dims = stacked_dims(model.overlays, names, first.params)
    scales = _scale_names(model, names)

    def joined_leaf(name: str) -> Tensor:
        parts = [result.params[name] for result in results]
        if name in site.params:
            before = site.params[name]
            if all(part is leaves.get(name, before) for part, leaves in zip(parts, expert_leaves, strict=True)):
                return before
        dim = dims.get(name)
        if dim is not None:
            return torch.cat(parts, dim)
        if name not in scales and not all(torch.equal(part, parts[0]) for part in parts):
            raise InputError(f"A pass gave each expert its own {name}, which they share.")
        # For a quantizer's scale that the experts share, the largest one covers the range of every expert.
        return torch.stack(parts).amax(0)

    def joined_mask(name: str) -> Tensor:
        if name not in dims:
            return site.masks[name]
        return torch.cat(
            [result.masks.get(name, torch.ones_like(result.params[name], dtype=torch.bool)) for result in results]
        )

    def joined_note(name: str) -> Tensor:
        """Single numbers are averaged over the experts, and anything larger is stacked."""
        stacked = torch.stack([result.notes[name] for result in results if name in result.notes])
        return stacked.double().mean().to(stacked.dtype) if stacked.ndim == 1 else stacked

    masked = dict.fromkeys(name for result in results for name in result.masks)
    return replace(
        site,
        model=model,
        params={name: joined_leaf(name) for name in first.params},
        masks={name: joined_mask(name) for name in masked},
        notes={name: joined_note(name) for name in first.notes},
    )


def _scale_names(model: Model, matrices: Sequence[str]) -> set[str]:
    names = set()
    for matrix in matrices:
        for overlay in model.overlays.of(matrix):
            if overlay.quantizes:
                names |= {f"{matrix}.{leaf}" for leaf in overlay.axes}
    return names
