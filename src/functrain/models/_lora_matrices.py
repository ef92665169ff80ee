"""LoRA's matrices are chosen by the module's own names, or by short names that mean the same in every family."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from functrain.errors import InputError
from functrain.models._protocol import Model
from functrain.models._wrapped.model import ModuleLM

# The families of transformers call their matrices so. A fused matrix stands under each of its parts.
_QKV = ("qkv_proj", "query_key_value", "c_attn", "wqkv")
_KV = ("kv_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_GATE_UP = ("gate_up_proj", "input_linear")
_IN_ATTENTION = {
    "q": ("q_proj", "query", "wq", "q_a_proj", "q_b_proj", *_QKV),
    "k": ("k_proj", "key", "wk", *_KV, *_QKV),
    "v": ("v_proj", "value", "wv", *_KV, *_QKV),
    "o": ("o_proj", "out_proj", "dense", "c_proj", "wo"),
}
_ELSEWHERE = {
    "q": ("q_proj",),
    "k": ("k_proj",),
    "v": ("v_proj",),
    "o": ("o_proj",),
    "gate": ("gate_proj", "w1", *_GATE_UP),
    "up": ("up_proj", "w3", "fc1", "c_fc", "fc_in", "wi", "dense_h_to_4h", "intermediate.dense", *_GATE_UP),
    "down": ("down_proj", "w2", "fc2", "c_proj", "fc_out", "wo", "dense_4h_to_h", "output.dense", "output_linear"),
}
_ATTENTION = re.compile(r"(?<!linear_)(attn|attention)\.")
_READ_BY_MAMBAS_KERNEL = ("out_proj", "x_proj", "dt_proj")


def lora_matrices(model: Model, names: Sequence[str] | None) -> list[str]:
    """Return the matrices that have one of these names, or match one as a glob. None asks for the default ones."""
    if not model.in_blocks:
        raise InputError(f"{model} has no linear layer that runs once on each input, so nothing can take an adapter.")
    if names is None:
        return [matrix for matrix in model.in_blocks if not _is_read_by_kernel(model, matrix)]

    spellings = {matrix: [matrix] for matrix in model.overlayable}
    for index, groups in enumerate(model.blocks):
        prefix = model.prefix(index)
        for matrix in (matrix for group in groups for matrix in group.matrices):
            spellings[matrix] += [prefix + name for name in _other_names(matrix.removeprefix(prefix))]

    chosen = set()
    for name in names:
        matches = _matching(spellings, name) or _matching(spellings, f"*.{name}")
        if not matches:
            raise InputError(_no_match(model, name if "." in name else f"*.{name}"))
        chosen.update(matches)
    return [matrix for matrix in model.overlayable if matrix in chosen]


def _matching(spellings: dict[str, list[str]], glob: str) -> list[str]:
    return [matrix for matrix, names in spellings.items() if any(fnmatchcase(name, glob) for name in names)]


def _other_names(path: str) -> list[str]:
    """Return the short names of the matrix at this path in a block, with and without `_proj`."""
    return [name + ending for name in _short_names(path) for ending in ("", "_proj")]


def _short_names(path: str) -> list[str]:
    if path.rpartition(".")[2] in _ELSEWHERE:  # The decoder's matrices have these very names.
        return [path.rpartition(".")[2]]
    path = f".{path.lower().removesuffix('.linear')}"
    table = _IN_ATTENTION if _ATTENTION.search(path) else _ELSEWHERE
    return [short for short, names in table.items() if any(path.endswith(f".{name}") for name in names)]


def _is_read_by_kernel(model: Model, matrix: str) -> bool:
    """Tell whether the fused kernel of a Mamba layer reads this weight itself, and so would skip PEFT's adapter."""
    if not (isinstance(model, ModuleLM) and model.is_stock):
        return False
    layer, _, name = matrix.rpartition(".")
    is_mamba = f"{layer}.A_log" in model.slots and f"{layer}.D" in model.slots
    return is_mamba and name in _READ_BY_MAMBAS_KERNEL


def _no_match(model: Model, glob: str) -> str:
    paths = []
    for index, groups in enumerate(model.blocks):
        paths += [matrix.removeprefix(model.prefix(index)) for group in groups for matrix in group.matrices]
    short_names = [name for name in _ELSEWHERE if any(name in _short_names(path) for path in paths)]
    names = dict.fromkeys([*short_names, *paths, *model.tables])
    return f"No matrix matches {glob!r}. There are {', '.join(names)}. In full, a name is like {model.in_blocks[0]}."
