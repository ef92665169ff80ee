"""How much memory a run will need, from shapes alone."""

import math
from typing import NamedTuple

from functrain import tree
from functrain.calibrate.internal import MOST_KEPT
from functrain.data.internal import cached_bytes, rows_written_at_once
from functrain.evaluate.internal import COMPARED_LOGITS, RESIDENT
from functrain.losses.internal import logits_at_once
from functrain.models import Decoder
from functrain.train import TrainState
from functrain.tree import Params, Tree

# Measured on Linux: Python with torch and a tokenizer; what DTensor imports; the allocator's keep on activations.
_PROCESS, _DTENSOR, _SLACK = 550e6, 150e6, 1.25
_PROCESS_WITHOUT_STEPS, _MAPPED = 420e6, 5e9  # the second is the most of a file
_COPIES_FOR_KL = 8  # of a chunk of logits: both sides' own, their logarithms, the terms and their gradients
_COPIES_FOR_SOLVER = 6  # of H: itself and its held-out part, the like of Y'X, and its Cholesky factor in fp64


class Memory(NamedTuple):
    """Bytes on each rank."""

    state: int
    peak: int


def estimate_memory(
    model: Decoder,
    state: TrainState,
    rows: int,
    length: int,
    *,
    ranks: int = 1,
    shard: bool = False,
    teacher: Params | None = None,
) -> Memory:
    """For steps of `rows` x `length` tokens in each forward pass of a rank. The tensors may be on the meta device.

    The peak adds the process, the state, the teacher, and the larger of two moments: the loss, when all activations are
    stored, and the end of the backward pass, when all gradients are. Probes that differentiate need more. With `shard`,
    the state is split over the `ranks`. `teacher` is the teacher's params.
    """
    params, parts = state.params, ranks if shard else 1

    def held(leaves: Tree) -> int:
        return sum(x.nbytes if x.ndim < 2 else -(-len(x) // parts) * (x.nbytes // len(x)) for x in tree.leaves(leaves))

    tokens, embedding, layers = rows * length, params["embed.weight"], model.config.layers
    block = model.layout[0].leaves(params)
    stream, stored = tokens * embedding.shape[1] * 4, tokens * _stored_for_each_token(model, block)
    weights = sum(leaf.nbytes for leaf in block.values())
    casts = weights // 2 if model.dtype else 0
    activations = layers * stream + stored if model.remat or parts > 1 else layers * (stored + casts)
    most = logits_at_once(embedding.device) // (2 if teacher else 1)
    logits = 4 * min(most, tokens * len(embedding)) * (_COPIES_FOR_KL if teacher else 1)
    if parts > 1:
        # All gradients are there from the start. The head is whole, with its gradient and the messages that sum that.
        working = _DTENSOR + held(params) + _SLACK * activations + logits + 4 * max(embedding.nbytes, weights)
    else:
        at_the_loss, at_the_end = _SLACK * activations + logits, held(params) + (_SLACK - 1) * activations
        working = embedding.nbytes + max(at_the_loss, at_the_end)
    working += min(held(state.probes), held(params))  # a probe's new state is made beside its old one
    return Memory(held(state), int(_PROCESS + held((state, teacher)) + working))


def estimate_inference_memory(
    model: Decoder,
    params: Params,
    rows: int,
    length: int,
    *,
    paged: bool = False,
    written: tuple[int, int] = (0, 0),
    room: float = math.inf,
    calibrated: int = 0,
    compared: bool = False,
) -> int:
    """The peak in bytes of work with no steps, on a CPU, with `rows` x `length` tokens in each forward pass.

    The model stays on disk if it is `paged`. `written` are the rows that it writes and their length, within the `room`
    of `own_windows`. Passes see `calibrated` tokens, and `compared` says that its KL is taken. Each is a phase, and
    the largest counts.
    """
    config, table, block = model.config, params["embed.weight"].nbytes, model.layout[0].leaves(params)
    weights, of_block = (sum(leaf.nbytes for leaf in own.values()) for own in (params, block))
    forward = rows * length * _stored_for_each_token(model, block) + paged * (of_block + 2.5 * table)
    cache = min(written[0], rows_written_at_once(config, written[1] or 1)) * cached_bytes(config, written[1])
    phases = [forward + min(room, cache + min(RESIDENT, weights // 2) * (paged and all(written)))]
    if compared:
        phases.append(forward + table * (not paged) + 4 * _COPIES_FOR_KL * COMPARED_LOGITS)
    if calibrated:
        widest = max(leaf.shape[-1] for leaf in block.values() if leaf.ndim == 2)
        streams = 8 * calibrated * params["embed.weight"].shape[1] + min(MOST_KEPT, 4 * calibrated * widest)
        phases += [streams + 3 * of_block + 4 * _COPIES_FOR_SOLVER * widest**2, 6 * table]
    if paged:
        return int(_PROCESS_WITHOUT_STEPS + max(phases))
    # Loading maps a file, and rounding a quantized model once and for all makes a copy of it.
    phases.append(weights if model.overlaid(params) else min(_MAPPED, weights / 2))
    return int(_PROCESS_WITHOUT_STEPS + weights + max(phases))


def _stored_for_each_token(model: Decoder, block: Params) -> int:
    """The bytes that a block keeps for its backward pass: the stream twice, and each matmul's input or output."""
    attention, last = model.layout[0].branches
    width, mlp = len(block[f"{attention.writer}.weight"]), block[f"{last.writer}.weight"].shape[1]
    if last.router and model.config.mixture:  # each chosen expert also keeps its input and its output
        mlp = model.config.mixture.chosen * (mlp + 2 * width // 3)
    queries, keys, _ = (len(block[f"{name}.weight"]) for name in attention.readers)
    computed = 2 * width + 3 * queries + 2 * keys + (3 if model.config.gated else 2) * mlp
    return 2 * width * 4 + computed * (model.dtype.itemsize if model.dtype else 4)
