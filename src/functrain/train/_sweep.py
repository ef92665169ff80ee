"""A sweep trains many runs at once, with one `vmap` over the pure step."""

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
    """A `Sweep` steps many runs at once, and is built by `sweep`.

    Every leaf of its states and metrics has a first axis, with one entry for each run.
    """

    build: Callable[..., Step]
    seeds: tuple[int, ...]
    hyperparameters: dict[str, Tensor]
    tracer: Callable[..., Tree] | None = None

    def init(self, params: Tree | Callable[[Key], Tree], *, buffers: Params | None = None) -> TrainState:
        """Return the runs' first states, stacked. `params` is one tree for all, or a function of each run's key."""
        states = []
        for run, seed in enumerate(self.seeds):
            step = self.build(**{name: values[run] for name, values in self.hyperparameters.items()})
            run_params = params(random.fold_in(random.key(seed), "params")) if callable(params) else params
            states.append(step.init(run_params, seed, buffers=buffers))
        stacked: TrainState = tree.stack(states)
        return stacked

    def __call__(
        self, states: TrainState, batch: Tree, *, batched: bool = False, due: Collection[str] | None = None
    ) -> tuple[TrainState, Metrics]:
        """Take one step of every run, on the same batch.

        With `batched`, the leaves of `batch` have an extra first axis, which gives each run a batch of its own.
        """
        values = {name: column.to(states.step.device) for name, column in self.hyperparameters.items()}
        advance = self._advance if self.tracer is None else self.tracer
        due = None if due is None else tuple(due)  # The tracer needs a value that it can hash.
        result: tuple[TrainState, Metrics] = advance(values, states, batch, batched, due)
        return result

    def table(self, metrics: Metrics | Sequence[Metrics]) -> list[dict[str, Any]]:
        """Return a row for each run, with its hyperparameters, seed and metrics, as `pandas.DataFrame` takes them.

        Given a list with the metrics of one step after another, it returns a row for each run and `step`.
        """
        settings = {name: column.tolist() for name, column in self.hyperparameters.items()} | {"seed": self.seeds}
        runs = range(len(self.seeds))
        if isinstance(metrics, dict):
            columns = settings | {name: values.tolist() for name, values in metrics.items()}
            return [{name: column[run] for name, column in columns.items()} for run in runs]

        tables = [self.table(dict(step_metrics)) for step_metrics in metrics]
        rows = []
        for run in runs:
            for step, table in enumerate(tables, 1):
                rows.append({"step": step, **table[run]})
        return rows

    def jit(self, *, compile: bool = False) -> "Sweep":
        """Return the same sweep, which records its tensor operations at the first call and replays them from then on.

        As under `jax.jit`, Python code in the objective, optimizer and probes runs only while recording, once for each
        set of shapes. `compile` also fuses the operations, which takes some seconds and on a CPU a C++ compiler.
        """
        return replace(self, tracer=traced(self._advance, compile))

    def _advance(
        self, values: dict[str, Tensor], states: TrainState, batch: Tree, batched: bool, due: Collection[str] | None
    ) -> Tree:
        # `vmap` gets bare leaves: its own walk over a tree is slow, and does not know every type of node.
        leaves, structure = optree.tree_flatten((values, states, batch if batched else None))
        result_structure: Any = None

        def advance_one_run(*run_leaves: Tensor) -> tuple[Tensor, ...]:
            nonlocal result_structure
            hyperparameters, state, run_batch = structure.unflatten(run_leaves)
            step = self.build(**hyperparameters)
            result = step(state, run_batch if batched else batch, due=due)
            result_leaves, result_structure = optree.tree_flatten(result)
            return tuple(result_leaves)

        stacked_leaves = torch.vmap(advance_one_run)(*leaves)
        return result_structure.unflatten(stacked_leaves)


def sweep(
    build: Callable[..., Step], *, seeds: Sequence[int] | None = None, **hyperparameters: Sequence[float] | Tensor
) -> Sweep:
    """Set up many runs that take their steps together.

    `hyperparameters` are lists of values by name, with one value for each run. Run i uses the step
    `build(name=values[i], ...)` and the seed `seeds[i]`. Without `seeds`, all runs have seed 0.

    >>> square = lambda x, batch, key: (x.square().sum(), 1)
    >>> runs = sweep(lambda lr: ft.make_step(square, ft.optim.sgdm(lr, beta=0.0)), lr=[0.25, 0.5])
    >>> runs(runs.init(torch.ones(1)), {})[0].params
    tensor([[0.5000],
            [0.0000]])
    """
    columns = {name: _column(values) for name, values in hyperparameters.items()}
    lengths = {name: column.numel() for name, column in columns.items()}
    if seeds is not None:
        lengths["seeds"] = len(seeds)

    run_count = max(lengths.values(), default=0)
    all_are_lists = all(column.ndim == 1 for column in columns.values())
    if run_count == 0 or not all_are_lists or any(length != run_count for length in lengths.values()):
        raise InputError(f"A sweep needs lists of one length, with an entry for each run, and was given {lengths}.")
    if seeds is None:
        seeds = [0] * run_count
    return Sweep(build, tuple(int(seed) for seed in seeds), columns)


def _column(values: Sequence[float] | Tensor) -> Tensor:
    if isinstance(values, Sequence) and any(isinstance(value, Tensor) for value in values):
        # `as_tensor` would read the tensors of a list as plain numbers, and so cut them off from their derivatives.
        return torch.stack([torch.as_tensor(value, dtype=torch.float64) for value in values])
    return torch.as_tensor(values, dtype=torch.float64)
