"""Calibration collects the inputs of each matrix of a model on some token sequences, which are called windows."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._objectives import before_padding, layout, packed
from functrain.models import Model
from functrain.models._stream import Window
from functrain.passes._statistics import Statistics
from functrain.quant._folding import with_matrices_rounded
from functrain.tree import Params


class Calibration:
    """This gives the inputs of each matrix on the calibration windows, and their statistics.

    It holds the hidden states at one depth only, so its memory does not grow with the model's depth.

    Ask for matrices in the order of the model. Each call first moves the states on to that matrix, through the
    `params` that it is given, so a caller can change each matrix once it has seen its inputs.
    Under `parallel.joined`, each rank holds its share of the windows, and statistics are those of all. States that
    would crowd a GPU wait on the host.

    >>> base = ft.load("tiny-llama")
    >>> windows = Calibration(base.model, base.params, [ft.losses.token_batch(torch.arange(18).view(2, 9))])
    >>> windows.statistics(base.params, "blocks.1.down", gram=True).gram.shape
    torch.Size([48, 48])
    """

    @torch.no_grad()
    def __init__(self, model: Model, params: Params, batches: Iterable[Batch]) -> None:
        device = model.placed_like(params).device
        share = _share_of_this_rank(_with_held_out_flags([_with_weights(batch) for batch in batches]))
        self.held_out = [batch["held_out"][before_padding(batch)].to(device) for batch in share]
        self.stream = model.stream(params, [_window(model, batch, device) for batch in share], with_matrices_rounded)

    def inputs(self, params: Params, name: str, *, keep: bool = False) -> Iterator[Tensor]:
        """Yield what the matrix `name`, such as `blocks.3.o`, is applied to: a row for each token, a batch at a time.

        Padding, which is all that follows a row's last target, is left out. With `keep`, the caller promises to change
        no matrix of this attention or MLP but its output matrix, until the states have moved past it. Up to 2 GB of
        that matrix's inputs are then cached, and reused when the states move past it.
        """
        return self.stream.inputs(params, name, keep=keep)

    def routed(self, params: Params, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the input of the MoE layer with the matrix `name`, and each expert's gate for each row."""
        return self.stream.routed(params, name)

    def residual(self, params: Params, name: str, *, after: bool = False) -> Iterator[Tensor]:
        """Yield the residual stream before the matrix `name` has added to it, or `after`, in the rows of `inputs`."""
        return self.stream.residual(params, name, after=after)

    def statistics(self, params: Params, name: str, *, gram: bool) -> Statistics:
        """Return the statistics of the inputs of the matrix `name`."""
        return _summed(Statistics(name, gram=gram), self.inputs(params, name))

    @torch.no_grad()
    def of_block(self, params: Params, index: int, *, gram: bool, ranges: bool = False) -> dict[str, Statistics]:
        """Return the statistics of all matrices of a block, from one pass through it. A group shares its statistics."""
        by_group = {
            group.matrices: Statistics(group.matrices[-1], gram=gram, ranges=ranges)
            for group in self.stream.model.blocks[index]
        }
        for names, rows in self.stream.block_inputs(params, index):
            by_group[names].add(rows)
        for statistics in by_group.values():
            statistics.sum_over_ranks()
        return {name: statistics for names, statistics in by_group.items() for name in names}

    @torch.no_grad()
    def of_head(self, params: Params, *, gram: bool, ranges: bool = False) -> Statistics:
        """Return the statistics of the head's inputs. This moves the states through all of the model."""
        return _summed(Statistics("head", gram=gram, ranges=ranges), self.stream.head_inputs(params))


def _with_weights(batch: Batch) -> Batch:
    """Give each example a weight of 1, in a batch that has `inputs` alone. Those need not be tokens."""
    if "weights" in batch:
        return batch
    inputs = batch["inputs"]
    return batch | {"weights": torch.ones((len(inputs), 1) if inputs.is_floating_point() else inputs.shape)}


def _summed(statistics: Statistics, batches: Iterable[Tensor]) -> Statistics:
    for rows in batches:
        statistics.add(rows)
    statistics.sum_over_ranks()
    return statistics


def _window(model: Model, batch: Batch, device: torch.device) -> Window:
    if model.packs_records:
        batch = packed(batch)
    elif layout(batch):
        raise InputError(f"{type(model).__name__} cannot keep records in one row apart. Give it one record a row.")
    # Attention skips the work between segments only if it can read them on the host.
    batch = {name: leaf if name == "segments" else leaf.to(device) for name, leaf in batch.items()}
    return Window(batch, before_padding(batch))


def _with_held_out_flags(batches: list[Batch]) -> list[Batch]:
    """Flag every fourth window, counting from the last, however they are batched. A single window is not flagged.

    A refit uses the flagged windows to check a fit to the others. The full statistics still include them.
    """
    counts = [len(batch["inputs"]) for batch in batches]
    total = sum(counts)
    all_flags = (torch.arange(total).flip(0) % 4 == 0) & (total > 1)
    flagged = []
    for batch, flags in zip(batches, all_flags.split(counts), strict=True):
        weights = batch["weights"]
        flagged.append(batch | {"held_out": flags.to(weights.device)[:, None].expand_as(weights)})
    return flagged


def _share_of_this_rank(batches: Iterable[Batch]) -> list[Batch]:
    ranks = parallel.size()
    useful = [batch for batch in batches if batch["weights"].any()]
    if len(useful) < ranks:
        rows = [row for batch in useful for row in _single_rows(batch)]
        useful = [row for row in rows if row["weights"].any()]
    if len(useful) < ranks:
        for_each = " for each rank" if ranks > 1 else ""
        raise InputError(f"Calibration needs at least one window with a target{for_each}.")
    return useful[parallel.rank() :: ranks]


def _single_rows(batch: Batch) -> list[Batch]:
    return [{name: leaf[row : row + 1] for name, leaf in batch.items()} for row in range(len(batch["inputs"]))]
