"""Calibration of a decoder whose subclass replaces a part of the forward pass, which the layout then does not describe.

Each block runs as the subclass wrote it, and the model's `linear` shows what each matrix is applied to.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.models._decoder.stream import channels_of_experts
from functrain.models._overlay import Overlays, Stack
from functrain.models._protocol import Tap
from functrain.models._stream import Stream
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._decoder.model import Decoder


@dataclass(frozen=True)
class TappedLinear(Overlays):
    """This `linear` computes what that of `model` does, and first shows each input to `tap`.

    An expert's matrices see only some of the tokens, so for them `Decoder.mixture` calls the tap instead.
    """

    model: "Decoder"
    tap: Tap

    def of(self, name: str) -> Stack:
        return self.model.overlays.of(name)

    def __call__(self, params: Params, name: str, x: Tensor) -> Tensor:
        if not self.model.branch_of(name).router:
            self.tap(name, x)
        return self.model.linear(params, name, x)


def _tapped(model: "Decoder", tap: Tap) -> "Decoder":
    return replace(model, linear=TappedLinear(model, tap), compile=False, remat=False)


class TappedStream(Stream):
    """This stream runs whole blocks, and needs no `block` to pass a tap on. Experts' rows are as in `BranchStream`."""

    model: "Decoder"

    def run_block(self, params: Params, index: int, x: Tensor, context: Any, tap: Tap) -> Tensor:
        return _tapped(self.model, tap).block(params, index, x, context)

    def inputs(self, params: Params, name: str, *, keep: bool = False) -> Iterator[Tensor]:
        branch = self.model.branch_of(name)
        if not (branch.router and name == branch.writer):
            yield from super().inputs(params, name, keep=keep)
            return
        block_params = self.model.gathered(params, self._block_of(name))
        for rows in super().inputs(params, branch.readers[0]):
            yield channels_of_experts(self.model, block_params, branch, rows)

    def block_inputs(self, params: Params, index: int) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        for group in self.model.blocks[index]:
            for rows in self.inputs(params, group.matrices[0]):
                yield group.matrices, rows

    def routed(self, params: Params, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        branch = self.model.branch_of(name)
        block_params = self.model.gathered(params, self._block_of(name))
        for rows in self.inputs(params, branch.readers[0]):
            yield rows, self.model.gates(block_params, branch, rows)


@torch.no_grad()
def require_chained_blocks(model: "Decoder", params: Params, tokens: Tensor) -> None:
    """Raise unless each matrix gets the same input in `apply` as when the blocks run one after the other."""
    in_apply: Params = {}
    in_chain: Params = {}

    def noting(inputs: Params) -> "Decoder":
        def tap(name: str, x: Tensor, residual: Tensor | None = None) -> None:
            inputs[name] = x.float().sum(-2)

        return _tapped(model, tap)

    noting(in_apply).apply(params, tokens)
    chained = noting(in_chain)
    x, context = chained.enter(params, {"inputs": tokens})
    for index in range(len(model.blocks)):
        x = chained.block(params, index, x, context)
    in_apply[model.head_name] = model.hidden(params, tokens)
    in_chain[model.head_name] = x
    for name, sums in in_chain.items():
        if name not in in_apply or not torch.allclose(sums, in_apply[name], rtol=1e-4, atol=1e-5):
            raise InputError(
                f"Calibration runs one block after the other, and {type(model).__name__} gives {name} other inputs "
                "than that. Make your change in `embed`, `block` or `features`."
            )
