"""The stream of a wrapped module. It stops inside a block, and skips the parts that it has passed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.models._decoder.experts import tokens_of
from functrain.models._stream import MOST_KEPT, Rounder, Stream, Window
from functrain.models._wrapped.call import Stop, Tapped
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._wrapped.model import ModuleLM


class _Reached(NamedTuple):
    """A run of a block has stopped at a matrix, with these tensors."""

    x: Tensor
    gates: Tensor | None
    residual: Tensor | None
    output: Tensor | None


class _Progress:
    """This is how far one batch has come within the current block."""

    def __init__(self) -> None:
        self.outputs: Params = {}
        """These are the final outputs of the writers that it has passed, and of the last matrices of parts."""
        self.kept: Params = {}
        """This is the input of a part's last matrix, from which the part's output follows without running it again."""


class _Staged(Tapped):
    """This call goes on from a batch's `progress`. It stops at the matrix `goal`, or `after` it, or else at the end."""

    def __init__(
        self, model: "ModuleLM", params: Params, entered: Tensor, progress: _Progress, goal: str | None, after: bool
    ) -> None:
        super().__init__(model, params, entered, lambda *_: None)
        self.outputs = progress.outputs
        self._kept = progress.kept
        self._goal = goal
        self._after = after

    def part(self, path: str, forward: Callable[[], Any]) -> Any:
        if path not in self.wiring.parts:
            return forward()
        name, form = self.wiring.parts[path]
        if name in self.outputs:
            return form.around(self.outputs[name].clone())
        if name in self._kept:
            return form.around(self.product(name, self._kept.pop(name)))
        return forward()

    def product(self, name: str, x: Tensor) -> Tensor:
        return self._staged([name], x, None, lambda: super(Tapped, self).product(name, x))

    def gated_sum(self, reader: str, x: Tensor, gates: Tensor) -> Tensor:
        names = self.model.routed[reader].matrices
        return self._staged(names, x, gates, lambda: super(Tapped, self).gated_sum(reader, x, gates))

    def _staged(self, names: Sequence[str], x: Tensor, gates: Tensor | None, compute: Callable[[], Tensor]) -> Tensor:
        last = names[-1]
        if last in self.outputs:
            return self.outputs[last].clone()
        is_goal = self._goal in names
        if is_goal and not self._after:
            raise Stop(_Reached(x, gates, self.residual(last), None))
        output = compute()
        if self.wiring.group_by_matrix[last].writes_residual or last in self.model.last_matrices:
            self.outputs[last] = output.clone()
        if is_goal:
            raise Stop(_Reached(x, gates, self.residual(last), output))
        return output


class ModuleStream(Stream):
    """With what this stream remembers of the current block, each of its matrices runs about once for each batch."""

    model: "ModuleLM"

    def __init__(self, model: "ModuleLM", params: Params, windows: Sequence[Window], rounded: Rounder) -> None:
        self._progress: dict[int, _Progress] = defaultdict(_Progress)
        self._latest: tuple[Any, Params, _Reached] | None = None
        self._furthest = -1
        super().__init__(model, params, windows, rounded)

    def inputs(self, params: Params, name: str, *, keep: bool = False) -> Iterator[Tensor]:
        branch = self.model.routed.get(name)
        kept_bytes = 0
        for place, window, reached, ready in self._reach(params, name):
            if branch and name == branch.writer:
                yield self._channels(ready, name, window, reached.x, reached.gates)
                continue
            kept_bytes += reached.x.nbytes
            if keep and name in self.model.last_matrices and kept_bytes <= MOST_KEPT:
                self._progress[place].kept[name] = reached.x
            yield window.rows(reached.x)

    def residual(self, params: Params, name: str, *, after: bool = False) -> Iterator[Tensor]:
        for _, window, reached, _ in self._reach(params, name, after):
            if reached.residual is None:
                raise InputError(f"The output of {name} is not added to the residual stream as it is.")
            yield window.rows(reached.residual)

    def routed(self, params: Params, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        for _, window, reached, _ in self._reach(params, name):
            assert reached.gates is not None
            yield window.rows(reached.x), window.rows(reached.gates)

    def gated_sums(self, params: Params, name: str) -> Iterator[Tensor]:
        for _, window, reached, _ in self._reach(params, name, after=True):
            assert reached.output is not None
            yield window.rows(reached.output)

    @torch.no_grad()
    def block_inputs(self, params: Params, index: int) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        groups = self.model.blocks[index]
        routed = self.model.routed
        writers = [group for group in groups if group.writes_residual and group.matrices[0] in routed]
        tapped = [group for group in groups if group not in writers]
        for window, shown, _ in self._tapped_runs(params, index, tapped):
            for group in tapped:
                yield group.matrices, window.rows(shown[group].x)
        for group in writers:
            for channels in self.inputs(params, group.matrices[0]):
                yield group.matrices, channels
        self._restart_block()

    def head_inputs(self, params: Params) -> Iterator[Tensor]:
        self.move_past(params, len(self.model.blocks) - 1)
        params = self._with_outer_leaves(params)
        for x, window in self._states():
            yield window.rows(self.model.features(params, x))

    @torch.no_grad()
    def move_past(self, params: Params, index: int) -> None:
        while self._depth <= index:
            ready = self._ready(params, self._depth)
            for place, (x, _) in enumerate(self._states()):
                output = self._run(ready, place, x, None, False)
                self.hidden[place] = self._contexts[place].take(self._depth, output).to(self.hidden[place].device)
                del self._progress[place]
            self._restart_block()
            self._depth += 1

    def forget(self) -> None:
        self._latest = None
        for progress in self._progress.values():
            progress.kept.clear()

    def _enter(self, params: Params) -> None:
        tables = [name for name in self.model.tables if name != "head"]
        super()._enter(self._rounded(self._with_outer_leaves(params), tables))

    def _with_outer_leaves(self, params: Params) -> Params:
        """Gather what lies outside of the blocks. That cannot wait for each batch, since some ranks have fewer."""
        outer = {name: leaf for name, leaf in params.items() if not name.startswith("blocks.")}
        gathered: Params = parallel.whole(outer) if parallel.is_sharded(outer) else {}
        return params | gathered

    def _restart_block(self) -> None:
        self._progress.clear()
        self._latest = None
        self._furthest = -1

    def _run(self, params: Params, place: int, x: Tensor, goal: str | None, after: bool) -> Any:
        call = _Staged(self.model, params, x, self._progress[place], goal, after)
        return call.block_alone(self._depth, self._contexts[place].arguments(self._depth, x))

    @torch.no_grad()
    def _reach(self, params: Params, name: str, after: bool = False) -> Iterator[tuple[int, Window, _Reached, Params]]:
        """Run each batch up to a matrix. Yield its place, its window, what it has reached, and the params it ran on."""
        index = self._block_of(name)
        if index < self._depth:
            raise InputError(f"Calibration only moves forward, and has passed {name}.")
        self.move_past(params, index - 1)
        groups = self.model.blocks[index]
        position = groups.index(self.model.group_of(name))
        if position < self._furthest:  # What is remembered may be out of date, since the caller has gone back.
            self._restart_block()
        self._furthest = position + 1 if after else position

        goal = groups[position].matrices[0]
        before = [matrix for group in groups[: position + 1] for matrix in group.matrices]
        ready = self._rounded(self.model.gathered(params, index), before if after else before[:-1])
        for place, (x, window) in enumerate(self._states()):
            # A refit reads a matrix's inputs and the residual stream side by side, and one run gives both.
            request = (place, goal, after)
            if not (self._latest and self._latest[0] == request and self._latest[1] is params):
                self._latest = request, params, self._run(ready, place, x, goal, after)
            if not isinstance(self._latest[2], _Reached):
                raise InputError(f"Block {index} did not run {name} on the calibration data.")
            yield place, window, self._latest[2], ready

    def _channels(self, params: Params, writer: str, window: Window, x: Tensor, gates: Any) -> Tensor:
        """Return the inputs of the experts' writer, with a row for each pair of a token and an expert chosen for it."""
        branch = self.model.routed[writer]
        rows = window.rows(x)
        sent_to = zip(self.model.experts(params, branch), tokens_of(window.rows(gates)), strict=True)
        return torch.cat([self.model.mix(expert, branch, rows[places]) for expert, places in sent_to])
