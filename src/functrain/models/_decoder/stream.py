"""The decoder's stream for calibration, which stops at each branch and so runs no block twice."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.models._decoder import layers
from functrain.models._decoder.experts import tokens_of
from functrain.models._decoder.layout import Branch, Context
from functrain.models._stream import MOST_KEPT, Rounder, Stream, Window
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._decoder.model import Decoder


class BranchStream(Stream):
    """This stream advances one branch (attention or MLP) at a time, so `_depth` counts branches and not blocks.

    In a MoE layer, the writer's inputs have one row for each pair of a token and an expert chosen for it.
    """

    model: "Decoder"

    def __init__(self, model: "Decoder", params: Params, windows: Sequence[Window], rounded: Rounder) -> None:
        self._branches = [(index, branch) for index, block in enumerate(model.layout) for branch in block.branches]
        self._depth_of = {name: depth for depth, (_, branch) in enumerate(self._branches) for name in branch.matrices}
        # In a parallel block, attention's output is held here until the MLP has also read the block's input.
        self._waiting: dict[int, Tensor] = {}
        # This caches a writer's inputs by batch, so that moving past the writer need not compute them again.
        self._kept: dict[int, Tensor] = {}
        super().__init__(model, params, windows, rounded)

    def inputs(self, params: Params, name: str, *, keep: bool = False) -> Iterator[Tensor]:
        branch, params = self._at_branch(params, name)
        is_writer = name == branch.writer
        if is_writer:
            params = self._rounded(params, branch.matrices)
        kept_bytes = 0
        for place, (x, window) in enumerate(self._states()):
            if branch.router:
                yield self._input_of_all_experts(params, branch, name, x, window)
                continue
            x = self._input(params, branch, name, x, window)
            kept_bytes += x.nbytes
            if keep and is_writer and kept_bytes <= MOST_KEPT:
                self._kept[place] = x
            yield window.rows(x)

    def residual(self, params: Params, name: str, *, after: bool = False) -> Iterator[Tensor]:
        self._move_to(params, name, after=after)
        for place, (x, window) in enumerate(self._states()):
            if self._waiting:
                x = x + self._waiting[place].to(x.device)
            yield window.rows(x)

    @torch.no_grad()
    def block_inputs(self, params: Params, index: int) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        branches = self.model.layout[index].branches
        _, params = self._at_branch(params, branches[0].writer)
        for entered, window in self._states():
            x = entered
            for branch in branches:
                for names in (branch.readers, (branch.writer,)):
                    if branch.router:
                        yield names, self._input_of_all_experts(params, branch, names[0], x, window)
                    else:
                        inputs = self._input(params, branch, names[0], entered if branch.parallel else x, window)
                        yield names, window.rows(inputs)
                if branch is not branches[-1]:  # only the last branch can have experts
                    x = x + self.model.write(params, branch, inputs)

    @torch.no_grad()
    def routed(self, params: Params, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        branch, params = self._at_branch(params, name)
        for x, window in self._states():
            rows = window.rows(self.model.normed(params, branch.norm, x))
            yield rows, self.model.gates(params, branch, rows)

    def head_inputs(self, params: Params) -> Iterator[Tensor]:
        """Yield the head's inputs without `logit_scale`, which is the same for every channel."""
        for x in self.outputs(params):
            yield self.model.normed(params, "final_norm", x).to(x.dtype)

    def move_past(self, params: Params, index: int) -> None:
        self._move_to(params, self.model.layout[index].branches[-1].writer, after=True)

    def forget(self) -> None:
        self._kept.clear()

    def _enter(self, params: Params) -> None:
        # The tables are computed and gathered once, and not for each batch. No context is kept: each is quick to make.
        tables = {"embed.weight": self.model.overlays.computed(params, "embed")}
        tables |= parallel.whole({name: params[name] for name in params if name.startswith("positions.")})
        params = params | tables
        plain = self.model.with_linear(layers.linear)
        home = self._home(params["embed.weight"].shape[1])
        self.hidden = [plain.enter(params, window.batch)[0].to(home) for window in self._windows]

    def _at_branch(self, params: Params, name: str) -> tuple[Branch, Params]:
        """Move to the branch of a matrix. Return it, and the params with all rows of its block."""
        self._move_to(params, name)
        index, branch = self._branches[self._depth]
        return branch, self.model.gathered(params, index)

    @torch.no_grad()
    def _move_to(self, params: Params, name: str, after: bool = False) -> None:
        """Move the states to the branch of the matrix `name`, or to the one `after` it."""
        if name not in self._depth_of:
            raise InputError(f"The model has no matrix {name}.")
        goal = self._depth_of[name] + 1 if after else self._depth_of[name]
        if goal < self._depth:
            raise InputError(f"Calibration only moves forward, and has passed {name}.")
        while self._depth < goal:
            self._pass_branch(params)
            self._depth += 1

    def _pass_branch(self, params: Params) -> None:
        index, branch = self._branches[self._depth]
        params = self._rounded(self.model.gathered(params, index), branch.matrices)
        following = self._branches[self._depth + 1 : self._depth + 2]
        next_is_parallel = any(later.parallel for _, later in following)
        for place, (x, window) in enumerate(self._states()):
            if place in self._kept:
                added = self.model.write(params, branch, self._kept.pop(place))
            else:
                added = self.model.added(params, branch, x, self._context(params, branch, window))
            home = self.hidden[place].device
            if next_is_parallel:
                self._waiting[place] = added.to(home)
                continue
            if branch.parallel:
                x.add_(self._waiting.pop(place).to(x.device))
            self.hidden[place] = x.add_(added).to(home)

    @torch.no_grad()
    def _input(self, params: Params, branch: Branch, name: str, x: Tensor, window: Window) -> Tensor:
        if name != branch.writer:
            return self.model.normed(params, branch.norm, x)
        return self.model.channels(params, branch, x, self._context(params, branch, window))

    @torch.no_grad()
    def _input_of_all_experts(self, params: Params, branch: Branch, name: str, x: Tensor, window: Window) -> Tensor:
        rows = window.rows(self.model.normed(params, branch.norm, x))
        return channels_of_experts(self.model, params, branch, rows) if name == branch.writer else rows

    def _context(self, params: Params, branch: Branch, window: Window) -> Context | None:
        return self.model.context_of(params, window.batch) if branch.kind == "attention" else None


def channels_of_experts(model: "Decoder", params: Params, branch: Branch, rows: Tensor) -> Tensor:
    """Return the inputs of a MoE layer's writer, with a row for each pair of an expert and a token sent to it."""
    experts = model.experts(params, branch)
    sent_to = tokens_of(model.gates(params, branch, rows))
    return torch.cat([model.mix(expert, branch, rows[places]) for expert, places in zip(experts, sent_to, strict=True)])
