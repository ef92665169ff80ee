"""The layout of the decoder's file."""

from collections.abc import Iterator

import gguf
import torch
from torch import Tensor

from functrain import axes
from functrain.io._gguf.architecture import (
    RELU_SHARPNESS,
    Architecture,
    architecture_of,
    file_shape,
    gemma_score_scale,
    interleave,
    interleaved_modules,
    tensor_names,
)
from functrain.io._gguf.layout import Conversion, Entry, Layout, constant
from functrain.io._gguf.write_settings import add_settings
from functrain.models import Config, Decoder, Rotary
from functrain.models._decoder.layers import frequencies
from functrain.tree import Params


def decoder_layout(model: Decoder, params: Params) -> Layout:
    """Return the layout of a model that `shaped` has made."""
    config = model.config
    size_of = axes.sizes(model.axes, params)
    architecture = architecture_of(config, size_of)
    names = tensor_names(model, architecture)
    if architecture.needs_head and config.tied:
        names["output"] = ("embed",)
    entries = [entry for item in names.items() for entry in _entries_of(model, params, architecture, *item)]

    writer = gguf.GGUFWriter(None, architecture.name)
    add_settings(writer, config, architecture, size_of)
    return Layout(architecture.name, [*entries, *_rope_entries(config)], writer.kv_data[0])


def _entries_of(
    model: Decoder, params: Params, architecture: Architecture, name: str, modules: tuple[str, ...]
) -> Iterator[Entry]:
    """Yield the weight of the tensor `name`, which stacks these modules, and the vectors that go with it."""
    config = model.config
    shapes = [params[f"{module}.weight"].shape for module in modules]
    height = sum(shape[0] for shape in shapes)
    feeds_relu = architecture.name == "mpt" and name.endswith("ffn_up")
    factor = RELU_SHARPNESS if feeds_relu else 1.0
    if architecture.name == "gemma3" and name.endswith("q_norm"):  # Its weight makes up for llama.cpp's fixed scale.
        fixed_scale = gemma_score_scale(config.layers, config.width, config.heads, config.head_dim)
        factor = (config.score_scale or config.head_dim**-0.5) / fixed_scale

    shape = file_shape(config, name, shapes)
    rows: Tensor | None = None
    if modules == ("positions",):
        rows = torch.arange(config.position_offset, height)
        shape = (len(rows), *shape[1:])
    elif modules[0] in interleaved_modules(model, architecture):
        rows = interleave(torch.arange(height), config.head_dim)
    weights = tuple(f"{module}.weight" for module in modules)
    is_f32 = modules[0] not in model.overlayable
    yield Entry(f"{name}.weight", shape, weights, rows, conversion=Conversion(factor), is_f32=is_f32)

    biases = tuple(f"{module}.bias" for module in modules)
    if biases[0] in params:
        yield Entry(f"{name}.bias", (height,), biases, rows, conversion=Conversion(factor))
    elif config.norm == "layer" and name.startswith("blk."):  # The architectures with LayerNorm insist on biases.
        yield constant(f"{name}.bias", torch.zeros(height))
    if feeds_relu:  # llama.cpp divides the activations by these.
        yield constant(f"{name.removesuffix('_up')}.act.scales", torch.full((height,), factor))


def _rope_entries(config: Config) -> Iterator[Entry]:
    """Yield the factors by which Llama 3's scaling or LongRoPE slows each frequency down."""
    rotary = config.rotary
    if rotary and rotary.band:
        plain = frequencies(Rotary(rotary.base), config.head_dim, torch.float64)
        yield constant("rope_freqs.weight", plain / frequencies(rotary, config.head_dim, torch.float64))
    if rotary and rotary.long:
        for name, slowdowns in (("long", rotary.long.long), ("short", rotary.long.short)):
            yield constant(f"rope_factors_{name}.weight", torch.tensor(slowdowns))
