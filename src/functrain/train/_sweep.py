"""Many runs at once: one `vmap` over the pure step."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import optree
import torch
from torch import Tensor

from functrain import random, tree
from functrain.errors import InputError
from functrain.random import Key
from functrain.train._state import Metrics, TrainState
from functrain.train._step import Step
from functrain.train._trace import traced
from functrain.tree import Params, Tree


@dataclass(frozen=True)
class Sweep:
    """See `sweep`. Every leaf of its states and metrics has a first axis with one entry a run."""

    build: Callable[..., Step]
    seeds: tuple[int, ...]
    hyperparameters: dict[str, Tensor]
    tracer: Callable[..., Tree] | None = None

    def init(self, params: Tree | Callable[[Key], Tree], *, buffers: Params | None = None) -> TrainState:
        """The stacked first states: from one set of parameters, or from a function of each run's key."""
        states = []
        for run, seed in enumerate(self.seeds):
            step = self.build(**{name: values[run] for name, values in self.hyperparameters.items()})
            own = params(random.fold_in(random.key(seed), "params")) if callable(params) else params
            states.append(step.init(own, seed, buffers=buffers))
        stacked: TrainState = tree.stack(states)
        return stacked

    def __call__(
        self, states: TrainState, batch: Tree, *, batched: bool = False, due: Collection[str] | None = None
    ) -> tuple[TrainState, Metrics]:
        """One step of every run, on the same batch; with `batched`, the batch's first axis gives each run its own."""

        values = {name: column.to(states.step.device) for name, column in self.hyperparameters.items()}
        advance = self._advance if self.tracer is None else self.tracer
        result: tuple[TrainState, Metrics] = advance(
            values, states, batch, batched, None if due is None else tuple(due)
        )
        return result

    def table(self, metrics: Metrics | Sequence[Metrics]) -> list[dict[str, Any]]:
        """A row for each run, with its hyperparameters, seed and metrics, as `pandas.DataFrame` takes them.

        A list has the metrics of one step after another, and gives a row for each run and `step`.
        """
        settings = {name: column.tolist() for name, column in self.hyperparameters.items()} | {"seed": self.seeds}
        steps = [({}, metrics)] if isinstance(metrics, dict) else [({"step": n}, x) for n, x in enumerate(metrics, 1)]
        columns = [(step, settings | {name: x.tolist() for name, x in found.items()}) for step, found in steps]
        return [
            step | {name: x[run] for name, x in own.items()} for run in range(len(self.seeds)) for step, own in columns
        ]

    def jit(self, *, compile: bool = False) -> "Sweep":
        """The same sweep, which records its tensor operations at the first call and replays them from then on.

        As under `jax.jit`, Python code in the objective, optimizer and probes runs only while recording, once for each
        set of shapes. `compile` also fuses the operations, which takes some seconds and on a CPU a C++ compiler.
        """
        return replace(self, tracer=traced(self._advance, compile))

    def _advance(
        self, values: dict[str, Tensor], states: TrainState, batch: Tree, batched: bool, due: Collection[str] | None
    ) -> Tree:
        # `vmap` gets bare leaves: its own walk over a tree is slow, and does not know every type of node.
        leaves, structure = optree.tree_flatten((values, states, batch if batched else None))
        layouts = []

        def one(*own: Tensor) -> tuple[Tensor, ...]:
            hyperparameters, state, own_batch = structure.unflatten(own)
            step = self.build(**hyperparameters)
            results, layout = optree.tree_flatten(step(state, own_batch if batched else batch, due=due))
            layouts.append(layout)
            return tuple(results)

        stacked = torch.vmap(one)(*leaves)
        return layouts[0].unflatten(stacked)


def sweep(
    build: Callable[..., Step], *, seeds: Sequence[int] | None = None, **hyperparameters: Sequence[float] | Tensor
) -> Sweep:
    """Run i uses the step `build(name=values[i], ...)` and `seeds[i]`; without `seeds`, all runs have seed 0.

    `hyperparameters` are those lists of values, by name.

    >>> square = lambda x, batch, key: (x.square().sum(), 1)
    >>> runs = sweep(lambda lr: ft.make_step(square, ft.optim.sgdm(lr, beta=0.0)), lr=[0.25, 0.5])
    >>> runs(runs.init(torch.ones(1)), {})[0].params
    tensor([[0.5000],
            [0.0000]])
    """
    columns = {name: _column(values) for name, values in hyperparameters.items()}
    lengths = {name: column.numel() for name, column in columns.items()} | (
        {} if seeds is None else {"seeds": len(seeds)}
    )
    if len(set(lengths.values())) != 1 or 0 in lengths.values() or any(c.ndim != 1 for c in columns.values()):
        raise InputError(f"A sweep needs lists of one length, with an entry for each run, and was given {lengths}.")
    runs = max(lengths.values())
    return Sweep(build, (0,) * runs if seeds is None else tuple(int(seed) for seed in seeds), columns)


def _column(values: Sequence[float] | Tensor) -> Tensor:
    if isinstance(values, Sequence) and any(isinstance(value, Tensor) for value in values):
        # `as_tensor` would read the tensors of a list as plain numbers, and so cut them off from their derivatives.
        return torch.stack([torch.as_tensor(value, dtype=torch.float64) for value in values])
    return torch.as_tensor(values, dtype=torch.float64)
