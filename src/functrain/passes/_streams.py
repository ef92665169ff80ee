"""The statistics of each site, from the changed model's stream and from the source's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from functrain import axes, masks
from functrain._runtime.kernels import matmul
from functrain.losses import Batch
from functrain.models import Branch, Bundle, Decoder
from functrain.passes._calibration import Calibration
from functrain.passes._experts import ByExpert, Rows
from functrain.passes._site import Site
from functrain.passes._statistics import Statistics
from functrain.tree import Params

Observe = Callable[[Decoder, Params, Branch, tuple[str, ...]], Statistics]


class Streams:
    """Ours starts, and moves on, only when a pass reads statistics."""

    def __init__(self, source: Bundle, windows: Sequence[Batch], needs: Collection[str], sequential: bool) -> None:
        """`source` still has the units that its masks call dead, and ours does not."""
        self._model, self._params, self._windows, self._needs = source.decoder, source.params, windows, needs
        self._wanted = {name: name in needs for name in ("gram", "ranges")}
        self._sequential = sequential or "source" in needs or "held_out" in needs
        self._alive = {axis: units.alive for axis, units in masks.units(source.masks).items()}
        self._sizes = axes.sizes(self._model.axes, self._params)
        self._source = Calibration(self._model, self._params, windows) if "source" in needs else None
        self._ours: Calibration | None = None
        self.starved: dict[tuple[str, int], bool] = {}
        """For each expert whose statistics were taken, whether it saw fewer tokens than a matrix has inputs."""

    def enter(self, model: Decoder, params: Params, index: int) -> Observe:
        """What takes the statistics in this block. Those before the first are the tables."""
        if index < 0:
            return lambda model, params, branch, names: self._of_head
        if self._sequential:
            return self._observe
        of_block = cache(lambda: self._stream(model, params).of_block(params, index, **self._wanted))
        return lambda model, params, branch, names: of_block()[names[0]]

    def by_expert(self, site: Site) -> ByExpert:
        """What takes the statistics of a mixture's experts, which are always sequential."""
        branch, name = site.branch, site.matrices[0]

        def rows() -> list[Rows]:
            ours = self._stream(site.model, site.params)
            wanted, inputs = self._wanted_outputs(ours, site.params, branch, name), ours.routed(site.params, name)
            held = ours.held_out if "held_out" in self._needs else [None] * len(ours.held_out)
            return [Rows(*x, *y, flags) for y, x, flags in zip(wanted, inputs, held, strict=True)]

        @cache
        def source_readers() -> Tensor:
            count = len(site.params[f"{branch.router}.weight"])
            return torch.cat([self._source_rows(name).unflatten(0, (count, -1)) for name in site.matrices], 1)

        def finish(found: Statistics, expert: int) -> None:
            if name != branch.writer:
                _through_readers(found, lambda: source_readers()[expert])

        return ByExpert(site, rows, lambda: Statistics(name, **self._wanted), finish, self.starved)

    def leave(self, index: int) -> None:
        """After this, the block's old weights are not read again."""
        if self._source:
            self._source.move_to(self._params, self._model.layout[index].branches[-1].writer, after=True)

    def forget_channels(self) -> None:
        if self._ours:
            self._ours.kept.clear()

    @cached_property
    def _of_head(self) -> Statistics:
        return Calibration(self._model, self._params, self._windows).of_head(self._params, **self._wanted)

    def _stream(self, model: Decoder, params: Params) -> Calibration:
        self._ours = self._ours or Calibration(model, params, self._windows)
        self._ours.model = model
        return self._ours

    def ends(self, model: Decoder, params: Params) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The head's input in the source and in ours, with the flags of the held-out rows."""
        assert self._source
        ours, last = self._stream(model, params), model.layout[-1].branches[-1].writer
        streams = self._source.residual(self._params, last, after=True), ours.residual(params, last, after=True)
        for theirs, own, held in zip(*streams, ours.held_out, strict=True):
            normed = self._model.features(self._params, theirs), model.features(params, own)
            yield normed[0].to(own.dtype), normed[1].to(own.dtype), held

    def _observe(self, model: Decoder, params: Params, branch: Branch, names: tuple[str, ...]) -> Statistics:
        ours, found = self._stream(model, params), Statistics(names[0], **self._wanted)
        wanted = self._wanted_outputs(ours, params, branch, names[0])
        inputs = ours.inputs(params, names[0], keep=self._source is not None)
        for (y, weights), x, held in zip(wanted, inputs, ours.held_out, strict=True):
            found.add(x, y, weights, held if "held_out" in self._needs else None)
        found.sum_over_ranks()
        if names[0] != branch.writer:
            _through_readers(found, lambda: torch.cat([self._source_rows(name) for name in names]))
        return found

    def _wanted_outputs(
        self, ours: Calibration, params: Params, branch: Branch, name: str
    ) -> Iterator[tuple[Tensor | None, Tensor | None]]:
        """For each batch, Y and the tokens' weights."""
        if not self._source:
            yield from [(None, None)] * len(ours.hidden)
        elif name != branch.writer:  # Y = X_source W', and X_source' X is the smaller product
            yield from ((x, None) for x in self._source.inputs(self._params, name))
        elif branch.post_norm:  # the stream is not linear in the writer, so that aims at the source's own outputs
            weight = self._source_rows(name)
            yield from ((matmul(x, weight.T), None) for x in self._source.inputs(self._params, name))
        else:  # what the stream still lacks of the source's, so the drift is made up for too
            pairs = zip(self._source.residual(self._params, name, after=True), ours.residual(params, name), strict=True)
            for goal, now in pairs:
                weights = 1 / (goal.square().mean(1) + self._model.config.eps) if "weighted" in self._needs else None
                lacking = goal[:, self._alive.get("residual", slice(None))] - now
                yield lacking / branch.scale - params.get(f"{name}.bias", 0), weights

    def _source_rows(self, name: str) -> Tensor:
        """The source's matrix, with the rows that ours still has."""
        rows = axes.flags_by_dim(self._model.axes, self._alive, f"{name}.weight", self._sizes).get(0, slice(None))
        return self._model.overlays.computed(self._params, name)[rows]


def _through_readers(found: Statistics, readers: Callable[[], Tensor]) -> None:
    """Turn the sums with the source's inputs into those with its outputs."""
    for part in (found, found.held_out):
        if part and part.cross is not None:
            part.cross = matmul(readers(), part.cross)
