"""A table says where llama.cpp keeps each of a family's leaves and settings."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.io._gguf.architecture import interleave, yarn_amplitude
from functrain.io._gguf.layout import Conversion, Entry, Layout
from functrain.models import ModuleLM

_IN_F32 = ("norm", "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "shortconv.conv")
"""Beside vectors and biases, llama.cpp wants the weights whose names end so in F32."""
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
}


class Target(NamedTuple):
    """This is a tensor of the file that is made of one leaf. Its fields are as in `Entry`."""

    name: str
    rows: Tensor | None = None
    columns: tuple[int, ...] = ()
    conversion: Conversion = Conversion()
    shape: tuple[int, ...] | None = None
    """By default it has the leaf's shape, with a first dimension for any experts."""


class Table(NamedTuple):
    architecture: str
    tensors: Mapping[str, str | Target | list[Target]]
    """A key is a module or a lone parameter, by its path within a block or else within the language model.

    A module's tensor gets the suffix `.weight`. A model need not have every key.
    """
    settings: Mapping[str, Any]
    """These keys follow the architecture's name. They add to `_common_settings`, and None leaves one out."""
    obstacles: Mapping[str, Any]
    """llama.cpp would not compute what these keys name. The model has it if the value is true."""
    biases: Collection[str] = ()
    """llama.cpp reads a bias beside these tensors."""
    constants: Sequence[Entry] = ()
    needs_head: bool = False
    """It is true if a tied embedding must be stored twice."""


ENDS = {"embed": "token_embd", "norm": "output_norm", "head": "output"}
ATTENTION = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
}
MLP = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
NEGATIVE_EXP = Conversion(factor=-1.0, exponential=True)
"""A recurrent layer learns the logarithm of its rate of decay, and llama.cpp stores the negative rate."""


def interleaved_attention(config: Any, head_dim: int) -> dict[str, str | Target]:
    """Return `ATTENTION` for an architecture whose RoPE turns neighbouring channels together."""
    queries = interleave(torch.arange(config.num_attention_heads * head_dim), head_dim)
    keys = queries[: config.num_key_value_heads * head_dim]
    return {**ATTENTION, "self_attn.q_proj": Target("attn_q", queries), "self_attn.k_proj": Target("attn_k", keys)}


def gate_and_up(suffix: str, width: int, experts: int = 1, alternating: bool = False) -> list[Target]:
    """Split a matrix in which each expert has its gate's rows and then its up's, or has them `alternating`."""
    places = torch.arange(experts * 2 * width)
    halves = places.view(experts, width, 2).mT if alternating else places.view(experts, 2, width)
    return [Target(f"ffn_gate{suffix}", halves[:, 0].flatten()), Target(f"ffn_up{suffix}", halves[:, 1].flatten())]


def by_layer(sizes: list[int]) -> int | list[int]:
    """Return a setting that has a size for each layer, as one number if they are all the same."""
    return sizes if len(set(sizes)) > 1 else sizes[0]


def rope_settings(config: Any, log_multiplier: float = 0.0) -> dict[str, Any]:
    """Return the base and the scaling of RoPE. llama.cpp lowers YaRN's amplitude by a `log_multiplier`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    settings: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] not in ("linear", "yarn"):
        return settings
    factor = float(rope["factor"] or config.max_position_embeddings / rope["original_max_position_embeddings"])
    settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": factor}
    if rope["rope_type"] == "linear":
        return settings
    _, amplitude = ROPE_INIT_FUNCTIONS["yarn"](config)
    missing_amplitude = amplitude * yarn_amplitude(factor**log_multiplier) / yarn_amplitude(factor)
    return settings | {
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
        "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
        "rope.scaling.yarn_log_multiplier": float(log_multiplier) or None,
        "rope.scaling.attn_factor": None if abs(missing_amplitude - 1) < 1e-6 else float(missing_amplitude),
    }


def rope_obstacles(config: Any) -> dict[str, bool]:
    rope = config.rope_parameters
    betas = (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    return {
        f"its {rope['rope_type']} scaling of RoPE": rope["rope_type"] not in ("default", "linear", "yarn"),
        "YaRN with its beta_fast and beta_slow": betas != (32, 1) and config.model_type != "ministral3",
    }


def silu_obstacle(config: Any) -> dict[str, bool]:
    return {f"its activation, {config.hidden_act}": config.hidden_act not in ("silu", "swish")}


def layout_from(table: Table, config: Any, model: ModuleLM) -> Layout:
    """Return the layout of a model whose language model has this `config` of transformers'."""
    for obstacle, is_present in table.obstacles.items():
        if is_present:
            raise InputError(f"This {model} model cannot be a GGUF file: llama.cpp would not compute {obstacle}.")
    # The file is written and read a block at a time.
    leaves = sorted(model.slots, key=lambda leaf: int(leaf.split(".")[1]) if leaf.startswith("blocks.") else -1)
    entries = [entry for leaf in leaves for entry in _entries_of(table, model, leaf)]
    if table.needs_head and model.head_name == "embed":
        entries += [entry._replace(name="output.weight") for entry in entries if entry.leaves == ("embed.weight",)]

    settings = _common_settings(config, entries) | dict(table.settings)
    fields = {f"{table.architecture}.{key}": _typed(value) for key, value in settings.items() if value is not None}
    return Layout(table.architecture, [*entries, *table.constants], fields)


def _common_settings(config: Any, entries: Sequence[Entry]) -> dict[str, Any]:
    mlp_widths = [entry.shape[0] for entry in entries if entry.name.endswith(".ffn_up.weight")]
    return {
        "feed_forward_length": by_layer(mlp_widths) if mlp_widths else None,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }


def _typed(value: Any) -> gguf.GGUFValue:
    if isinstance(value, list):
        item_type = gguf.GGUFValueType.get_type(value[0])
        return gguf.GGUFValue(value, gguf.GGUFValueType.ARRAY, item_type)
    return gguf.GGUFValue(value, _VALUE_TYPES[type(value)])


def _entries_of(table: Table, model: ModuleLM, leaf: str) -> Iterator[Entry]:
    """Yield the tensors that are made of a leaf. There are none if the table has no place for it."""
    if in_block := re.fullmatch(r"blocks\.(\d+)\.(.+)", leaf):
        prefix, path = f"blk.{in_block[1]}.", in_block[2]
    else:
        prefix, path = "", leaf.removeprefix("model.").removeprefix("language_model.")
    key = path.removesuffix(".weight").removesuffix(".bias")
    suffix = path.removeprefix(key)
    targets = table.tensors.get(key, [])

    slot = model.slots[leaf]
    height, *row_shape = slot.to_leaf(torch.empty(slot.shape, device="meta")).shape
    if len(row_shape) == 2:  # A convolution's kernel is (channels, 1, taps).
        row_shape = row_shape[1:]
    for given in targets if isinstance(targets, list) else [targets]:
        target = Target(given) if isinstance(given, str) else given
        if suffix == ".bias" and target.name not in table.biases:
            continue
        rows = height if target.rows is None else len(target.rows)
        by_expert = (slot.shape[0], rows // slot.shape[0]) if slot.by_expert else (rows,)
        shape = target.shape or (*by_expert, *row_shape)
        is_f32 = suffix != ".weight" or len(shape) == 1 or target.name.endswith(_IN_F32)
        name = prefix + target.name + suffix
        yield Entry(name, shape, (leaf,), target.rows, target.columns, target.conversion, is_f32=is_f32)
