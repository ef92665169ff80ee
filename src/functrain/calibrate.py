"""Calibration, block by block: what each matrix sees on some windows, given the blocks before it as they now are."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._cross_entropy import at_least_fp32
from functrain.losses._objectives import layout
from functrain.models import Context, Decoder
from functrain.models._kernels import matmul
from functrain.tree import Params

__all__ = ["Calibration"]

_IN_THE_MLP = ("gate", "up", "down")


class _Reached(Exception):
    """Ends a branch at the matrix that was asked for."""


class Calibration:
    """The windows' hidden states at one depth, and nothing else, so memory does not grow with the model's depth.

    Ask for matrices in the order of the model. Each call first moves the states on to that matrix's branch, through
    the `params` that it is given, so a caller can change each branch once it has seen that branch's inputs.

    >>> import functrain as ft
    >>> base = ft.load("tiny-llama")
    >>> windows = Calibration(base.model, base.params, [ft.losses.token_batch(torch.arange(18).view(2, 9))])
    >>> windows.gram(base.params, "blocks.1.down").shape
    torch.Size([48, 48])
    """

    @torch.no_grad()
    def __init__(self, model: Decoder, params: Params, batches: Iterable[Batch]) -> None:
        self._model, self._branch = replace(model, compile=False, remat=False), 0
        self._batches = [{name: leaf.to(params["embed.weight"].device) for name, leaf in b.items()} for b in batches]
        if not any(batch["weights"].any() for batch in self._batches):
            raise InputError("Calibration needs at least one window with a target.")
        self.hidden = [model.embed(params, batch["inputs"], self._context(params, batch)) for batch in self._batches]

    def inputs(self, params: Params, name: str) -> Iterator[Tensor]:
        """What the matrix `name`, such as `blocks.3.o`, is applied to: a row for each token, a batch at a time.

        Padding, which is all that follows a row's last target, is left out.
        """
        _, index, role = name.split(".")
        branch = 2 * int(index) + (role in _IN_THE_MLP)
        self._move_to(params, branch)

        def spy(params: Params, reached: str, x: Tensor) -> Tensor:
            if reached == name:
                raise _Reached(x)
            return self._model.linear(params, reached, x)

        for x, batch in zip(self.hidden, self._batches, strict=True):
            try:
                self._run(replace(self._model, linear=spy), params, branch, x, batch)
            except _Reached as stop:
                seen = stop.args[0]
            else:
                raise InputError(f"The model has no matrix {name}.")
            real = (batch["weights"] != 0).flip(1).cumsum(1).flip(1) > 0
            yield at_least_fp32(seen.flatten(0, 1) if real.all() else seen[real])

    def gram(self, params: Params, name: str) -> Tensor:
        """H, the sum of x x' over a matrix's inputs."""
        return _finite_sum(name, (matmul(x.T, x) for x in self.inputs(params, name)))

    def squares(self, params: Params, name: str) -> Tensor:
        """H's diagonal alone."""
        return _finite_sum(name, (x.square().sum(0) for x in self.inputs(params, name)))

    @torch.no_grad()
    def _move_to(self, params: Params, goal: int) -> None:
        if goal < self._branch:
            raise InputError(f"Calibration only moves forward, and has passed block {goal // 2}.")
        for branch in range(self._branch, goal):
            for x, batch in zip(self.hidden, self._batches, strict=True):
                if not self._model.config.parallel:
                    x += self._run(self._model, params, branch, x, batch)
                elif branch % 2:  # both branches read the block's input, so the states move only at its end
                    x.copy_(self._model.block(params, branch // 2, x, self._context(params, batch)))
        self._branch = goal

    @torch.no_grad()
    def _run(self, model: Decoder, params: Params, branch: int, x: Tensor, batch: Batch) -> Tensor:
        if branch % 2:
            return model.mlp(params, branch // 2, x)
        return model.attention(params, branch // 2, x, self._context(params, batch))

    def _context(self, params: Params, batch: Batch) -> Context:
        return self._model.context(params, batch["inputs"], **layout(batch))  # type: ignore[arg-type]


def _finite_sum(name: str, terms: Iterator[Tensor]) -> Tensor:
    total = next(terms).contiguous()
    for term in terms:
        total += term
    if not total.isfinite().all():
        raise InputError(f"The inputs of {name} are not finite on the calibration data. Check the weights before it.")
    return total
