"""The original model's side of calibration, which several variants of one model can share."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from functrain import axes, masks
from functrain._runtime.kernels import matmul
from functrain._runtime.paged import is_paged, page, read
from functrain.losses import Batch
from functrain.models import Bundle, Group
from functrain.models._bundle import model_of
from functrain.passes._calibration import Calibration
from functrain.passes._statistics import Statistics

if TYPE_CHECKING:
    from functrain.passes._stored import Changed

_MOST_RECORDED = 1 << 27
"""If a paged model's stream has more bytes than this, its recorded rows wait on disk."""


class Original:
    """This runs the original model on the windows, one block at a time, and gives what the targets are made from.

    It still has the units that its masks call dead.

    A stream only moves forward. So if the original `is_shared`, it records the rows of all groups of the current block,
    and each variant reads that record.
    """

    def __init__(self, bundle: Bundle, windows: Sequence[Batch]) -> None:
        self.model = model_of(bundle)
        self.params = bundle.params
        self.alive = {axis: units.alive for axis, units in masks.units(bundle.masks).items()}
        self.is_shared = False
        self.tables: dict[tuple[str, str], Changed] = {}
        """These are the tables that a variant has finished, by name and label, for others with the same label."""
        self._windows = windows
        self._sizes = axes.sizes(self.model.axes, self.params)
        self._calibration: Calibration | None = None
        self._block = 0
        self._record: dict[str, list[Tensor]] = {}
        self._of_head: dict[tuple[bool, bool], Statistics] = {}

    def start(self) -> None:
        """Start the stream, which only a pass that needs "source" reads."""
        self._calibration = self._calibration or Calibration(self.model, self.params, self._windows)

    def leave(self, index: int) -> None:
        """Move past a block, whose weights are then not read again."""
        self._record = {}
        self._block = index + 1
        if self._calibration:
            self._calibration.stream.move_past(self.params, index)

    def rows(self, group: Group) -> Iterator[Tensor]:
        """Yield the rows that the target of a group in the current block is made from, a batch at a time.

        These are its inputs if it does not write to the residual stream. Otherwise they are that stream after it, or
        its own outputs if the stream is not linear in them.
        """
        if not self.is_shared:
            yield from self._computed_rows(group)
            return
        if not self._record:
            self._record = {each.matrices[0]: self._recorded_rows(each) for each in self.model.blocks[self._block]}
        device = self.model.placed_like(self.params).device
        for rows in self._record[group.matrices[0]]:
            yield read(rows).to(device, copy=True)  # The refit of experts writes into its targets.

    def head_inputs(self) -> Iterator[Tensor]:
        """Yield the head's inputs, once the last block is done."""
        assert self._calibration
        for x in self._calibration.stream.outputs(self.params):
            yield self.model.features(self.params, x)

    def of_head(self, *, gram: bool, ranges: bool) -> Statistics:
        """Return the statistics of the head's inputs, which take a pass of their own through the whole model."""
        if (gram, ranges) not in self._of_head:
            calibration = Calibration(self.model, self.params, self._windows)
            self._of_head[gram, ranges] = calibration.of_head(self.params, gram=gram, ranges=ranges)
        return self._of_head[gram, ranges]

    def weight(self, name: str) -> Tensor:
        """Return the original matrix, with the rows that the compressed one still has."""
        flags = axes.flags_by_dim(self.model.axes, self.alive, f"{name}.weight", self._sizes)
        return self.model.overlays.computed(self.params, name)[flags.get(0, slice(None))]

    def is_routed(self, group: Group) -> bool:
        branch = self.model.branch_of(group.matrices[0])
        return bool(branch and branch.router)

    def _computed_rows(self, group: Group) -> Iterator[Tensor]:
        assert self._calibration
        name = group.matrices[0]
        if not group.writes_residual:
            return self._calibration.inputs(self.params, name, keep=True)
        if group.residual_scale is not None:
            return self._calibration.residual(self.params, name, after=True)
        if self.is_routed(group):
            return self._calibration.stream.gated_sums(self.params, name)
        weight = self.weight(name)
        return (matmul(x, weight.T) for x in self._calibration.inputs(self.params, name))

    def _recorded_rows(self, group: Group) -> list[Tensor]:
        """Return copies of the group's rows, since the stream overwrites its states as it moves on."""
        assert self._calibration
        hidden = self._calibration.stream.hidden
        if is_paged(self.params) and sum(x.nbytes for x in hidden) > _MOST_RECORDED:
            return [page(rows) for rows in self._computed_rows(group)]
        return [rows.to(hidden[0].device, copy=True) for rows in self._computed_rows(group)]
