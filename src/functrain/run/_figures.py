"""The figures of `summary.json`. Parameters, non-zeros, bytes and latency are apart, since each can move alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from functrain import evaluate, masks, tree
from functrain.io import Bundle
from functrain.io._bundle import STORED_TYPES
from functrain.models import Decoder
from functrain.models._export import to_stock
from functrain.train import TrainState
from functrain.tree import Tree


def size_and_speed(state: TrainState, bundle: Bundle | None, batch: Tree, dtype: str | None) -> dict[str, Any]:
    leaves = tree.leaves(state.params)
    figures: dict[str, Any] = {"parameters": tree.size(leaves), "nonzeros": sum(int(x.count_nonzero()) for x in leaves)}
    figures |= {f"density/{name}": int(m.count_nonzero()) / m.numel() for name, m in masks.weights(state.masks).items()}
    if bundle is None:
        return figures | {"stored_parameters": figures["parameters"], "bytes": sum(leaf.nbytes for leaf in leaves)}
    model, stored, item_bytes = bundle.model, figures["parameters"], STORED_TYPES[dtype or bundle.stored_dtype].itemsize
    if isinstance(model, Decoder):
        stored, model = tree.size(to_stock(model, state.params, state.masks).params), replace(model, compile=False)
        cached = sum(len(leaf) for name, leaf in state.params.items() if name.endswith((".k.weight", ".v.weight")))
        figures["kv_cache_bytes_per_token"] = cached * item_bytes
    figures |= {"stored_parameters": stored, "bytes": stored * item_bytes}
    if isinstance(batch, dict) and batch.keys() >= {"inputs", "targets", "weights"}:
        row = {name: leaf[:1] for name, leaf in batch.items()}
        row["weights"] = row["weights"].new_ones(row["weights"].shape)
        figures["latency_seconds"] = evaluate.latency(model, state.params | state.buffers, row)
    return figures


def file_bytes(model_folder: Path) -> int:
    return sum(file.stat().st_size for file in model_folder.glob("*.safetensors"))
