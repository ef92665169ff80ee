"""The least memory that a run needs, from shapes alone, and the most that it has used."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

from functrain import tree
from functrain.models import Model
from functrain.train import TrainState
from functrain.tree import Params, Tree


class Memory(NamedTuple):
    """These are bytes on each rank."""

    state: int
    peak: int
    """This is a lower bound on the most that is held at once."""


def estimate_memory(
    model: Model,
    state: TrainState,
    rows: int,
    length: int,
    *,
    ranks: int = 1,
    shard: bool = False,
    teacher: Params | None = None,
) -> Memory:
    """Estimate the memory of steps with `rows` x `length` tokens in each forward pass of a rank.

    The peak counts the state, the `teacher`'s params, and the larger of the stored activations and the gradients. It
    leaves out the process itself, logits, temporaries and what the allocator keeps, so it is a lower bound. With
    `shard`, the state is split over the `ranks`. The tensors may be on the meta device.
    """
    parts = ranks if shard else 1

    def held(leaves: Tree) -> int:
        return sum(x.nbytes if x.ndim < 2 else x.nbytes // parts for x in tree.leaves(leaves))

    tokens = rows * length
    params = state.params
    stored = [tokens * _stored_for_each_token(model, params, index) for index in range(len(model.blocks))]
    stream = tokens * model.placed_like(params).shape[-1] * 4
    recomputes = getattr(model, "remat", False) or parts > 1
    activations = len(stored) * stream + max(stored) if recomputes else sum(stored)
    # An optimizer has state for what is trained, and so for what has a gradient.
    optimized = tree.named(state.opt)
    gradients = held([leaf for name, leaf in params.items() if any(path.endswith(name) for path in optimized)])
    return Memory(held(state), held((state, teacher)) + max(activations, gradients))


def estimate_inference_memory(
    model: Model, params: Params, rows: int, length: int, *, paged: bool = False, calibrated: int = 0
) -> int:
    """Return a lower bound in bytes for work with no steps, with `rows` x `length` tokens in each forward pass.

    It counts the weights, or if they are `paged` only the largest block or table, and the residual stream. Passes that
    see `calibrated` tokens also hold their hidden states, and the Hessian of the widest matrix.
    """
    blocks = [model.block_leaves(params, index) for index in range(len(model.blocks))]
    largest_block = max(sum(leaf.nbytes for leaf in block.values()) for block in blocks)
    embedding = model.placed_like(params)
    width = embedding.shape[-1]
    working = 4 * rows * length * width
    if calibrated:
        widest = max(leaf.shape[1] for block in blocks for leaf in block.values() if leaf.ndim == 2)
        working = 4 * calibrated * width + 4 * widest**2
    if paged:
        return max(
            embedding.nbytes, *(params[f"{name}.weight"].nbytes for name in model.tables), largest_block + working
        )
    return sum(leaf.nbytes for leaf in params.values()) + working


def _stored_for_each_token(model: Model, params: Params, index: int) -> int:
    """Return the least bytes that a block keeps for its backward pass: its input, and its readers' outputs."""
    computed = 0
    for group in model.blocks[index]:
        if group.writes_residual:
            continue
        for name in group.matrices:
            outputs = len(params[f"{name}.weight"])
            branch = model.branch_of(name)
            if branch and branch.router:
                outputs = outputs // model.expert_count(params, branch) * model.experts_chosen
            computed += outputs
    dtype = getattr(model, "dtype", None) or torch.float32
    return 4 * model.placed_like(params).shape[-1] + computed * dtype.itemsize


def peak_memory() -> dict[str, int]:
    """Return the most bytes that this process has held, on Linux, and on its GPU if it has used one."""
    figures = {}
    status = Path("/proc/self/status")  # `ru_maxrss` would include the parent's peak
    resident = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    if resident:
        figures["peak_memory_bytes"] = 1024 * int(resident[1])
    if torch.cuda.is_initialized():
        figures["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated()
    return figures
