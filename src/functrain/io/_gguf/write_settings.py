"""A decoder's sizes and settings are written as a GGUF file's metadata."""

from collections.abc import Mapping

import gguf

from functrain.io._gguf.architecture import Architecture, sliding_period, yarn_amplitude
from functrain.models import Config, Rotary


def add_settings(
    writer: gguf.GGUFWriter, config: Config, architecture: Architecture, size_of: Mapping[str, int]
) -> None:
    _add_sizes(writer, config, architecture, size_of)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.eps)
    else:
        writer.add_layer_norm_eps(config.eps)
    if architecture.name == "gptneox":
        writer.add_parallel_residual(config.parallel)
    if architecture.name == "mpt":
        writer.add_max_alibi_bias(0.0)
    if config.rotary:
        _add_rope(writer, config.rotary, config.head_dim)
    if moe := config.mixture:
        writer.add_expert_count(moe.experts)
        writer.add_expert_used_count(moe.chosen)
        writer.add_expert_feed_forward_length(moe.mlp)
    first_layer = config.layer(0)
    if architecture.name.startswith("granite"):
        if not first_layer.rotary:  # llama.cpp takes this key as Granite's switch for RoPE.
            writer.add_rope_scaling_finetuned(False)
        writer.add_embedding_scale(config.embed_factor)
        writer.add_residual_scale(config.mlp_scale)
        writer.add_attention_scale(config.score_scale or config.head_dim**-0.5)
        writer.add_logit_scale(1 / config.logit_scale)
    if architecture.name == "gemma3" and first_layer.window and first_layer.rotary:
        writer.add_sliding_window(first_layer.window)
        writer.add_sliding_window_pattern(sliding_period(config))
        writer.add_rope_freq_base_swa(first_layer.rotary.base)


def _add_sizes(writer: gguf.GGUFWriter, config: Config, architecture: Architecture, size_of: Mapping[str, int]) -> None:
    def by_layer(sizes: list[int]) -> int | list[int]:
        """Only these two architectures take a size for each layer. For the others, all layers have been made alike."""
        return sizes if architecture.name in ("deci", "openelm") else sizes[0]

    layers = range(config.layers)
    writer.add_vocab_size(config.vocab)
    writer.add_context_length(config.positions)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(by_layer([size_of[f"mlp.{i}"] for i in layers]))
    writer.add_head_count(by_layer([size_of[f"kv_heads.{i}"] * size_of[f"group.{i}"] for i in layers]))
    writer.add_head_count_kv(by_layer([size_of[f"kv_heads.{i}"] for i in layers]))
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)


def _add_rope(writer: gguf.GGUFWriter, rotary: Rotary, head_dim: int) -> None:
    """The factors of Llama 3's scaling and of LongRoPE are not here, since the file has them as tensors."""
    writer.add_rope_dimension_count(int(head_dim * rotary.share))
    writer.add_rope_freq_base(rotary.base)
    if scaling := rotary.yarn or rotary.long:
        writer.add_rope_scaling_orig_ctx_len(int(scaling.context))
        writer.add_rope_scaling_attn_factors(rotary.amplitude / yarn_amplitude(rotary.factor))
    if rotary.yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rotary.factor)
    elif rotary.factor != 1 and not rotary.band:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rotary.factor)
