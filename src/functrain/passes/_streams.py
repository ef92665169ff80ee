"""The statistics of each site, from the streams of the compressed model and of the original one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain._runtime.kernels import matmul
from functrain.losses import Batch
from functrain.models import Group, Model
from functrain.passes._calibration import Calibration
from functrain.passes._experts import ByExpert, Rows
from functrain.passes._original import Original
from functrain.passes._site import Site, branch_at
from functrain.passes._statistics import Statistics
from functrain.tree import Params

Observe: TypeAlias = Callable[[Model, Params, Group], Statistics]


class _Target(NamedTuple):
    """A group is fitted to this on one batch."""

    y: Tensor | None = None
    token_weights: Tensor | None = None


class Streams:
    """This holds each model's stream, which is its hidden states on the windows, and moves them block by block.

    A pass that needs "source" gets the stream of the original model too.
    The compressed model's stream starts, and moves on, only when a pass reads statistics.

    The `original` still has the units that its masks call dead, and the compressed model does not.
    """

    def __init__(self, original: Original, windows: Sequence[Batch], needs: Collection[str], sequential: bool) -> None:
        self._original = original
        self._windows = windows
        self._needs = needs
        self._sums = {"gram": "gram" in needs, "ranges": "ranges" in needs}
        self._sequential = sequential or "source" in needs or "held_out" in needs
        self._has_targets = "source" in needs
        if self._has_targets:
            original.start()
        self._compressed: Calibration | None = None
        self.starved: dict[tuple[str, int], bool] = {}
        """This tells, for each expert with statistics, whether it saw fewer tokens than a matrix has inputs."""

    def enter(self, model: Model, params: Params, index: int) -> Observe:
        """Return the function that takes the statistics in one block.

        A negative `index` stands for the embedding or the head. Both get the statistics of the head's inputs.
        """
        if index < 0:
            return lambda model, params, group: self._original.of_head(**self._sums)
        if self._sequential:
            return self._observe
        of_block = cache(lambda: self._compressed_stream(model, params).of_block(params, index, **self._sums))
        return lambda model, params, group: of_block()[group.matrices[0]]

    def catch_up(self, model: Model, params: Params, index: int) -> None:
        """Move the compressed model past a finished block now, so that it caches nothing while it waits."""
        if self._compressed:
            self._compressed_stream(model, params).stream.move_past(params, index)

    def forget_kept_inputs(self) -> None:
        if self._compressed:
            self._compressed.stream.forget()

    def by_expert(self, site: Site) -> ByExpert:
        """Return what takes the statistics of a MoE layer's experts. Those are always sequential."""
        group = site.group
        name = group.matrices[0]

        def rows() -> list[Rows]:
            compressed = self._compressed_stream(site.model, site.params)
            targets = self._targets(compressed, site.params, group)
            routed = compressed.routed(site.params, name)
            batches = zip(targets, routed, self._held_out_flags(compressed), strict=True)
            return [Rows(x, gates, target.y, target.token_weights, held) for target, (x, gates), held in batches]

        @cache
        def original_weights() -> Tensor:
            experts = site.model.expert_count(site.params, branch_at(site))
            return torch.cat([self._original.weight(name).unflatten(0, (experts, -1)) for name in group.matrices], 1)

        def finish(statistics: Statistics, expert: int) -> None:
            if not group.writes_residual:
                _inputs_to_outputs(statistics, lambda: original_weights()[expert])

        return ByExpert(site, rows, lambda: Statistics(name, **self._sums), finish, self.starved)

    def head_inputs(self, model: Model, params: Params) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the head's inputs in the original model and in the compressed one, with the held-out rows' flags."""
        compressed = self._compressed_stream(model, params)
        outputs = compressed.stream.outputs(params)
        for original_features, x, held in zip(self._original.head_inputs(), outputs, compressed.held_out, strict=True):
            yield original_features.to(x.dtype), model.features(params, x).to(x.dtype), held

    def _compressed_stream(self, model: Model, params: Params) -> Calibration:
        self._compressed = self._compressed or Calibration(model, params, self._windows)
        self._compressed.stream.model = model  # passes may have added overlays
        return self._compressed

    def _held_out_flags(self, compressed: Calibration) -> Sequence[Tensor | None]:
        return compressed.held_out if "held_out" in self._needs else [None for _ in compressed.held_out]

    def _observe(self, model: Model, params: Params, group: Group) -> Statistics:
        name = group.matrices[0]
        compressed = self._compressed_stream(model, params)
        statistics = Statistics(name, **self._sums)
        targets = self._targets(compressed, params, group)
        inputs = compressed.inputs(params, name, keep=self._has_targets)
        for target, x, held in zip(targets, inputs, self._held_out_flags(compressed), strict=True):
            statistics.add(x, target.y, target.token_weights, held)
        statistics.sum_over_ranks()
        if not group.writes_residual:
            _inputs_to_outputs(statistics, lambda: torch.cat([self._original.weight(name) for name in group.matrices]))
        return statistics

    def _targets(self, compressed: Calibration, params: Params, group: Group) -> Iterator[_Target]:
        name = group.matrices[0]
        original = self._original
        if not self._has_targets:
            for _ in compressed.held_out:
                yield _Target()
        elif not group.writes_residual or group.residual_scale is None:
            # A reader's target is `X_original @ W.T`. This yields `X_original` instead, because its product with X is a
            # smaller matrix. `_inputs_to_outputs` applies W to the sums afterwards.
            # If the stream is not linear in a writer, its target is the original matrix's output.
            for rows in original.rows(group):
                yield _Target(rows)
        else:
            # The target is the original stream after this matrix minus the compressed stream before it. So the
            # refit also corrects the errors of earlier matrices.
            is_routed = original.is_routed(group)
            bias = 0 if is_routed else params.get(f"{name}.bias", 0)  # An expert's is part of the gated sum.
            for goal, stream in zip(original.rows(group), compressed.residual(params, name), strict=True):
                weights = 1 / (goal.square().mean(1) + original.model.norm_eps) if "weighted" in self._needs else None
                residual = goal[:, original.alive.get("residual", slice(None))] - stream
                yield _Target(residual / group.residual_scale - bias, weights)


def _inputs_to_outputs(statistics: Statistics, original_weight: Callable[[], Tensor]) -> None:
    """Convert `cross` from `X_original.T @ X` to `Y.T @ X`, for the original outputs `Y = X_original @ W.T`."""
    for part in (statistics, statistics.held_out):
        if part and part.cross is not None:
            part.cross = matmul(original_weight(), part.cross)
