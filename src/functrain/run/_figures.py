"""These functions compute the figures of `summary.json`.

Parameters, non-zeros, bytes and latency are reported separately, since each can change without the others.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from functrain import evaluate, masks, parallel, quant, tree
from functrain.io._described import own_folder_reason
from functrain.io._gguf.shape import quantizers_of
from functrain.io._layouts import to_hf
from functrain.io._own_weights import as_stored, stored_bytes
from functrain.io._quantized import packing_of
from functrain.masks import Masks
from functrain.models import Bundle, Decoder
from functrain.models._bundle import STORED_TYPES
from functrain.quant._folding import folded
from functrain.train import TrainState
from functrain.tree import Params, Tree

# Above this many multiplications (parameters x tokens), a CPU takes so long that one timing is steady.
_LONG_WORK = 1 << 35


def count_parameters(bundle: Bundle) -> int:
    """Count the parameters, without the leaves of overlays and a module's buffers."""
    return tree.size([bundle.params[name] for name in _parameter_names(bundle)])


def _parameter_names(bundle: Bundle) -> list[str]:
    stacks = bundle.model.overlaid(bundle.params)
    others = {f"{name}.{leaf}" for name, stack in stacks.items() for overlay in stack for leaf in overlay.axes}
    others |= set(bundle.model.constants)
    return [name for name in bundle.params if name not in others]


def sizes_of(bundle: Bundle, dtype: str | None, rounded: Params | None = None) -> dict[str, Any]:
    """Return the model's sizes as `save` would store it in `dtype`, without the files' headers.

    A caller that has the result of `quant.rounded` can give it as `rounded`, to spare that work.
    """
    item_bytes = STORED_TYPES[dtype or bundle.stored_dtype].itemsize
    model = bundle.model
    if own_folder_reason(bundle):
        return _unpadded_sizes(bundle, item_bytes, rounded or bundle.params)

    plain, weights = quant.unquantized(model, rounded or bundle.params)
    exported, params = folded(model, bundle.params)
    hf = to_hf(plain, weights, bundle.masks)
    packed = packing_of(hf, exported.overlaid(params), params, bundle.config)
    if block_quantizers := quantizers_of(model, bundle.params):  # GGUF needs next to no padding
        stored = tree.size(weights)
        saved_bytes = sum(
            int(weights[f"{name}.weight"].numel() * (item_bytes - quantizer.type.bits / 8))
            for name, quantizer in block_quantizers.items()
        )
    else:
        stored = tree.size(packed.hf.params)
        saved_bytes = packed.saved_bytes(item_bytes) + (stored - tree.size(hf.params)) * item_bytes
        if packed.framework != "mlx":  # An MLX folder has the text model alone.
            saved_bytes -= sum(tensor.nbytes for tensor in bundle.carried.values())
    sizes = _counts({name: leaf for name, leaf in weights.items() if name not in model.constants}, bundle.masks)
    if isinstance(model, Decoder):
        sizes["kv_cache_bytes_per_token"] = item_bytes * _cached_per_token(model, weights)
    constants = tree.size([weights[name] for name in model.constants])
    return sizes | {"stored_parameters": stored - constants, "bytes": stored * item_bytes - saved_bytes}


def _unpadded_sizes(bundle: Bundle, item_bytes: int, rounded: Params) -> dict[str, Any]:
    """Return the sizes of a model in functrain's own folder, which has no padding."""
    computed = as_stored(replace(bundle, params=rounded))
    model = computed.model
    weights = quant.rounded(model, computed.params)
    sizes = _counts({name: weights[name] for name in _parameter_names(computed)}, computed.masks)
    if isinstance(model, Decoder):
        sizes["kv_cache_bytes_per_token"] = item_bytes * _cached_per_token(model, weights)
    stored = computed if rounded is bundle.params else as_stored(bundle)
    return sizes | {"stored_parameters": sizes["parameters"], "bytes": stored_bytes(stored, item_bytes)}


def _cached_per_token(model: Decoder, params: Params) -> int:
    """Count the keys' and values' channels of all layers."""
    return sum(len(params[f"{block.prefix}{name}.weight"]) for block in model.layout for name in ("k", "v"))


def _counts(weights: Tree, alive: Masks) -> dict[str, Any]:
    densities = {f"density/{name}": tree.nonzeros(live) / live.numel() for name, live in masks.weights(alive).items()}
    return {"parameters": tree.size(weights), "nonzeros": tree.nonzeros(weights), **densities}


def state_figures(state: TrainState) -> dict[str, Any]:
    """Return the sizes of weights that belong to no bundle."""
    size = {"stored_parameters": tree.size(state.params), "bytes": sum(x.nbytes for x in tree.leaves(state.params))}
    return _counts(state.params, state.masks) | size


def model_figures(bundle: Bundle, batch: Tree, dtype: str | None) -> dict[str, Any]:
    """Return the model's sizes, and its latency on the first row of the batch."""
    params = quant.rounded(bundle.model, bundle.params)
    figures = sizes_of(bundle, dtype, params)
    if isinstance(batch, dict) and batch.keys() >= {"inputs", "targets", "weights"}:
        model = replace(bundle.model, compile=False) if isinstance(bundle.model, Decoder) else bundle.model
        row = {name: leaf[:1] for name, leaf in batch.items()}
        row["weights"] = row["weights"].new_ones(row["weights"].shape)
        on_cpu = next(iter(params.values())).is_cpu
        slow = on_cpu and figures["parameters"] * row["inputs"].numel() > _LONG_WORK
        repeats = 1 if slow else 3
        figures["latency_seconds"] = evaluate.latency(model, params | bundle.buffers, row, repeats)
    return figures


def prefixed(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures with `eval/` before each key that has no slash."""
    return {name if "/" in name else f"eval/{name}": value for name, value in evaluation.items()}


@parallel.once
def file_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in ([model] if model.is_file() else model.glob("*.safetensors")))
