"""A stream holds the hidden states of the calibration sequences (windows), and moves them through a model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain._runtime.kernels import at_least_fp32
from functrain.errors import InputError
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._protocol import Group, Model, Tap

# One stream may take this share of the GPU's free memory. The original model's stream and the solver need room too.
_SHARE_OF_GPU = 0.25
MOST_KEPT = 1 << 31
"""A stream caches at most so many bytes of a matrix's inputs."""

Rounder: TypeAlias = Callable[["Model", Params, Collection[str]], Params]
"""It returns the params with the named matrices rounded once, so that their quantizers need not run for each batch."""


class Window(NamedTuple):
    """This is one batch of windows, on the model's device."""

    batch: dict[str, Tensor]
    real: Tensor
    """These flag the tokens that are not padding."""

    @property
    def device(self) -> torch.device:
        return self.batch["inputs"].device

    def rows(self, x: Tensor) -> Tensor:
        """Return a row of `x` for each real token, in at least fp32. `x` is (batch, time, channels), or flattened."""
        rows = x.flatten(0, -2) if self.real.all() else x.reshape(*self.real.shape, -1)[self.real]
        return at_least_fp32(rows)


class _Shown(NamedTuple):
    """A block passed these tensors to its `Tap` for one group of matrices."""

    x: Tensor
    residual: Tensor | None


class Stream:
    """A stream holds the windows' hidden states at one depth, so its memory does not grow with the model's depth.

    A stream only moves forward, and computes with the `params` given to each call. Its iterators yield one batch at a
    time, with a row for each token that is not padding. This base class stops only between blocks, and runs the whole
    block again whenever inputs inside it are requested. A model that can stop inside a block may return a subclass from
    `Model.stream`.
    """

    def __init__(self, model: "Model", params: Params, windows: Sequence[Window], rounded: Rounder) -> None:
        self.model = model
        self._windows = windows
        self._round = rounded
        self._depth = 0
        self.hidden: list[Tensor] = []
        self._enter(params)

    def inputs(self, params: Params, name: str, *, keep: bool = False) -> Iterator[Tensor]:
        """Yield what the matrix `name` is applied to.

        With `keep`, the stream may cache these inputs. The caller promises to change only this matrix before the stream
        moves on, or else to call `forget`.
        """
        group = self.model.group_of(name)
        for window, shown, _ in self._tapped_runs(params, self._block_of(name), [group]):
            yield window.rows(shown[group].x)

    def residual(self, params: Params, name: str, *, after: bool = False) -> Iterator[Tensor]:
        """Yield the residual stream before the matrix `name` has added to it, or `after`."""
        group = self.model.group_of(name)
        if not group.writes_residual or group.residual_scale is None:
            raise InputError(f"The output of {name} is not added to the residual stream as it is.")
        for window, shown, block_params in self._tapped_runs(params, self._block_of(name), [group]):
            x, residual = shown[group]
            if residual is None:
                raise InputError(f"{name} writes the residual stream, so its block must show the tap that `residual`.")
            if after:
                residual = residual + group.residual_scale * self.model.linear(block_params, name, x)
            yield window.rows(residual)

    def block_inputs(self, params: Params, index: int) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        """Yield each group's matrices with their inputs, from one pass of each batch through a block."""
        groups = self.model.blocks[index]
        for window, shown, _ in self._tapped_runs(params, index, groups):
            for group in groups:
                yield group.matrices, window.rows(shown[group].x)

    def routed(self, params: Params, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the input of the MoE layer with the matrix `name`, and each expert's gate for each row."""
        raise InputError(f"The stream of {type(self.model).__name__} does not show its experts.")

    def gated_sums(self, params: Params, name: str) -> Iterator[Tensor]:
        """Yield the gated sum of the outputs of the experts whose writer is `name`."""
        branch = self.model.branch_of(name)
        assert branch
        for x, gates in self.routed(params, name):
            yield self.model.gated_sum(self.model.gathered(params, self._block_of(name)), branch, x, gates)

    def outputs(self, params: Params) -> Iterator[Tensor]:
        """Yield the hidden states after the last block."""
        self.move_past(params, len(self.model.blocks) - 1)
        for x, window in self._states():
            yield window.rows(x)

    def head_inputs(self, params: Params) -> Iterator[Tensor]:
        """Yield what the head is applied to."""
        for x in self.outputs(params):
            yield self.model.features(params, x).to(x.dtype)

    @torch.no_grad()
    def move_past(self, params: Params, index: int) -> None:
        """Move the states to the end of a block. The weights up to there are not read again."""
        while self._depth <= index:
            block_params = self._ready(params, self._depth)
            for place, (x, _) in enumerate(self._states()):
                x = self.model.block(block_params, self._depth, x, self._contexts[place])
                self.hidden[place] = x.to(self.hidden[place].device)
            self._depth += 1

    def forget(self) -> None:
        """Drop the inputs that `inputs(keep=True)` cached. Call this if other weights than that matrix have changed."""

    def run_block(self, params: Params, index: int, x: Tensor, context: Any, tap: "Tap") -> Tensor:
        """Run a block so that it shows `tap` the input of each group."""
        return self.model.block(params, index, x, context, tap=tap)

    def _enter(self, params: Params) -> None:
        self._contexts: list[Any] = []
        for window in self._windows:
            x, context = self.model.enter(params, window.batch)
            home = self.hidden[0].device if self.hidden else self._home(x.shape[-1])
            self.hidden.append(x.to(home))
            self._contexts.append(context)

    def _home(self, width: int) -> torch.device:
        """Return the device that stores the hidden states. It is the CPU if they would take too much GPU memory."""
        device = self._windows[0].device
        size = 4 * width * sum(window.real.numel() for window in self._windows)
        has_room = device.type != "cuda" or size <= _SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0]
        return device if has_room else torch.device("cpu")

    def _states(self) -> Iterator[tuple[Tensor, Window]]:
        """Yield each batch's states, on the model's device."""
        for x, window in zip(self.hidden, self._windows, strict=True):
            yield x.to(window.device), window

    def _rounded(self, params: Params, names: Collection[str]) -> Params:
        return self._round(self.model, params, names) if len(self._windows) > 1 else params

    def _ready(self, params: Params, index: int) -> Params:
        names = [name for group in self.model.blocks[index] for name in group.matrices]
        return self._rounded(self.model.gathered(params, index), names)

    def _block_of(self, name: str) -> int:
        for index, groups in enumerate(self.model.blocks):
            if any(name in group.matrices for group in groups):
                return index
        raise InputError(f"The model's blocks have no matrix {name}.")

    @torch.no_grad()
    def _tapped_runs(
        self, params: Params, index: int, groups: Sequence["Group"]
    ) -> Iterator[tuple[Window, dict["Group", _Shown], Params]]:
        """Run a block on each batch without moving past it. Yield the batch, the `groups`' inputs and the params."""
        if index < self._depth:
            raise InputError(f"Calibration only moves forward, and has passed {groups[0].matrices[0]}.")
        self.move_past(params, index - 1)
        block_params = self._ready(params, index)
        for (x, window), context in zip(self._states(), self._contexts, strict=True):
            yield window, self._run_with_tap(block_params, index, x, context, groups), block_params

    def _run_with_tap(
        self, params: Params, index: int, x: Tensor, context: Any, groups: Sequence["Group"]
    ) -> dict["Group", _Shown]:
        by_first_matrix = {group.matrices[0]: group for group in groups}
        shown: dict[Group, _Shown] = {}

        def tap(name: str, x: Tensor, residual: Tensor | None = None) -> None:
            group = by_first_matrix.get(name)
            if group in shown:
                raise InputError(f"Block {index} showed its tap {name} twice. Calibration needs one input for it.")
            if group:
                shown[group] = _Shown(x, residual)

        self.run_block(params, index, x, context, tap)
        for name, group in by_first_matrix.items():
            if group not in shown:
                raise InputError(f"Block {index} of {type(self.model).__name__} never showed its tap {name}.")
        return shown
