"""The figures of `summary.json`. Parameters, non-zeros, bytes and latency are apart, since each can move alone."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from functrain import evaluate, masks, parallel, quant, tree
from functrain.io._gguf.shape import quantizers_of
from functrain.io._quantized import Packed
from functrain.masks import Masks
from functrain.models import Bundle, Decoder
from functrain.models._bundle import STORED_TYPES
from functrain.models._decoder.export import to_hf
from functrain.models._protocol import active_overlays
from functrain.quant._folding import folded
from functrain.train import TrainState
from functrain.tree import Params, Tree

_LONG_WORK = 1 << 35  # products, which a CPU takes so long over that one timing is steady


def count_parameters(bundle: Bundle) -> int:
    """Without the leaves of overlays."""
    stacks = active_overlays(bundle.model, bundle.params)
    added = {f"{name}.{leaf}" for name, stack in stacks.items() for overlay in stack for leaf in overlay.axes}
    return tree.size([leaf for name, leaf in bundle.params.items() if name not in added])


def sizes_of(bundle: Bundle, dtype: str | None, rounded: Params | None = None) -> dict[str, Any]:
    """As `save` would store it in `dtype`, without the files' headers. `rounded` spares it `quant.rounded`."""
    weights, item_bytes, saving = bundle.params, STORED_TYPES[dtype or bundle.stored_dtype].itemsize, 0
    figures, stored = dict[str, Any](), tree.size(weights)
    if isinstance(decoder := bundle.model, Decoder):
        exported, params = folded(decoder, weights)
        plain, weights = quant.unquantized(decoder, rounded or weights)
        hf = to_hf(plain, weights, bundle.masks)
        packed = Packed(hf, exported.overlaid(params), params)
        stored = tree.size(packed.hf.params)
        saving = packed.saved_bytes(item_bytes) + (stored - tree.size(hf.params)) * item_bytes
        if blocks := quantizers_of(decoder, bundle.params):  # GGUF needs next to no padding
            stored = tree.size(weights)
            saving = sum(
                int(weights[f"{k}.weight"].numel() * (item_bytes - x.type.bits / 8)) for k, x in blocks.items()
            )
        cached = sum(
            len(weights[f"{name}.weight"]) for block in decoder.layout for name in block.branches[0].readers[1:]
        )
        figures["kv_cache_bytes_per_token"] = cached * item_bytes
    return (
        _counts(weights, bundle.masks) | figures | {"stored_parameters": stored, "bytes": stored * item_bytes - saving}
    )


def _counts(weights: Tree, alive: Masks) -> dict[str, Any]:
    densities = {f"density/{name}": tree.nonzeros(live) / live.numel() for name, live in masks.weights(alive).items()}
    return {"parameters": tree.size(weights), "nonzeros": tree.nonzeros(weights), **densities}


def state_figures(state: TrainState) -> dict[str, Any]:
    """The sizes of weights that belong to no bundle."""
    size = {"stored_parameters": tree.size(state.params), "bytes": sum(x.nbytes for x in tree.leaves(state.params))}
    return _counts(state.params, state.masks) | size


def model_figures(bundle: Bundle, batch: Tree, dtype: str | None) -> dict[str, Any]:
    """The model's sizes, and its latency on the first row of the batch."""
    params = quant.rounded(bundle.model, bundle.params)
    figures = sizes_of(bundle, dtype, params)
    if isinstance(batch, dict) and batch.keys() >= {"inputs", "targets", "weights"}:
        model = replace(bundle.model, compile=False) if isinstance(bundle.model, Decoder) else bundle.model
        row = {name: leaf[:1] for name, leaf in batch.items()}
        row["weights"] = row["weights"].new_ones(row["weights"].shape)
        on_cpu = next(iter(params.values())).is_cpu
        slow = on_cpu and figures["parameters"] * row["inputs"].numel() > _LONG_WORK
        figures["latency_seconds"] = evaluate.latency(model, params | bundle.buffers, row, 1 if slow else 3)
    return figures


def prefixed(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """With `eval/` before each key that has no slash."""
    return {name if "/" in name else f"eval/{name}": value for name, value in evaluation.items()}


@parallel.once
def file_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in ([model] if model.is_file() else model.glob("*.safetensors")))
