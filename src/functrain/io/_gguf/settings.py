"""A decoder's settings as a GGUF file's keys, and back."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import gguf
import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.io._gguf.architecture import OWN_ARCHITECTURES, Architecture, gemma_score_scale, sliding_period
from functrain.models import Decoder, Rotary
from functrain.models._decoder.layers import frequencies

BY_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
_ORIGINAL = "rope.scaling.original_context_length"
_GRANITE = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}


def add_settings(
    writer: gguf.GGUFWriter, model: Decoder, architecture: Architecture, size_of: Mapping[str, int]
) -> None:
    config, layers = model.config, range(model.config.layers)

    def by_layer(sizes: list[int]) -> int | list[int]:
        return sizes if architecture.name in ("deci", "openelm") else sizes[0]

    writer.add_vocab_size(config.vocab)
    writer.add_context_length(config.positions)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(by_layer([size_of[f"mlp.{i}"] for i in layers]))
    writer.add_head_count(by_layer([size_of[f"kv_heads.{i}"] * size_of[f"group.{i}"] for i in layers]))
    writer.add_head_count_kv(by_layer([size_of[f"kv_heads.{i}"] for i in layers]))
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    (writer.add_layer_norm_rms_eps if config.norm == "rms" else writer.add_layer_norm_eps)(config.eps)
    if architecture.name == "gptneox":
        writer.add_parallel_residual(config.parallel)
    if architecture.name == "mpt":
        writer.add_max_alibi_bias(0.0)
    if rotary := config.rotary:
        writer.add_rope_dimension_count(int(config.head_dim * rotary.share))
        writer.add_rope_freq_base(rotary.base)
        if scaled := rotary.yarn or rotary.long:
            writer.add_rope_scaling_orig_ctx_len(int(scaled.context))
            writer.add_rope_scaling_attn_factors(rotary.amplitude / _yarn_amplitude(rotary.factor))
        if (rotary.factor != 1 and not rotary.band) or rotary.yarn:
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN if rotary.yarn else gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rotary.factor)
    if mixture := config.mixture:
        writer.add_expert_count(mixture.experts)
        writer.add_expert_used_count(mixture.chosen)
        writer.add_expert_feed_forward_length(mixture.mlp)
    if architecture.name.startswith("granite"):
        writer.add_embedding_scale(config.embed_factor)
        writer.add_residual_scale(config.mlp_scale)
        writer.add_attention_scale(config.score_scale or config.head_dim**-0.5)
        writer.add_logit_scale(1 / config.logit_scale)
    if architecture.name == "gemma3" and (first := config.layer(0)).window and first.rotary:
        writer.add_sliding_window(first.window)
        writer.add_sliding_window_pattern(sliding_period(config))
        writer.add_rope_freq_base_swa(first.rotary.base)


def _yarn_amplitude(factor: float) -> float:
    """What llama.cpp multiplies the file's attn_factor by."""
    return 1 + 0.1 * math.log(max(factor, 1))


@dataclass(frozen=True)
class Settings:
    """The keys of a file that is being read, without their architecture's prefix."""

    architecture: str
    own: Mapping[str, Any]
    has: Callable[[str], bool]
    values: Callable[[str, tuple[int, ...]], Tensor]
    """A tensor of the file, which must have that shape."""
    unknown: Callable[[str], InputError]

    def by_layer(self, key: str) -> list[int]:
        value = self.own.get(key, self.own["attention.head_count"]) if key.endswith("_kv") else self.own[key]
        if 0 in (sizes := value if isinstance(value, list) else [value] * self.own["block_count"]):
            raise self.unknown(f"a layer whose {key} is 0")
        return sizes

    def config(self) -> dict[str, Any]:
        """The Hugging Face config, apart from the vocabulary."""
        own, name, has = self.own, self.architecture, self.has
        strange = ("attention.max_alibi_bias", "attention.clamp_kqv", "final_logit_softcapping")
        for key in filter(own.get, (*strange, "expert_shared_feed_forward_length")):
            raise self.unknown(f"{key} = {own[key]}")
        if name == "olmo2" and own.get("attention.sliding_window"):
            raise self.unknown("the sliding layers of OLMo 3")
        (mlp, heads, kv_heads), width = map(self.by_layer, BY_LAYER), own["embedding_length"]
        config: dict[str, Any] = {"tie_word_embeddings": not has("output.weight")}
        eps = _as_written(own.get("attention.layer_norm_rms_epsilon") or own["attention.layer_norm_epsilon"])
        if name in ("gpt2", "mpt"):
            return config | {
                "model_type": "gpt2",
                "n_positions": own["context_length"],
                "n_layer": own["block_count"],
                "n_embd": width,
                "n_head": heads[0],
                "n_inner": mlp[0],
                "layer_norm_epsilon": eps,
                "activation_function": "relu" if name == "mpt" else "gelu_new",
            }
        head_dim = own.get("attention.key_length", width // heads[0])
        config |= {
            "max_position_embeddings": own["context_length"],
            "num_hidden_layers": own["block_count"],
            "hidden_size": width,
            "intermediate_size": max(mlp),
            "rope_parameters": self._rope(head_dim),
            "num_attention_heads": max(kv_heads) * max(a // b for a, b in zip(heads, kv_heads, strict=False)),
        }
        if name == "gptneox":
            return config | {
                "model_type": "gpt_neox",
                "layer_norm_eps": eps,
                "use_parallel_residual": own["use_parallel_residual"],
            }
        biased = has("blk.0.attn_output.bias") or (has("blk.0.attn_q.bias") and has("blk.0.ffn_up.bias"))
        family = "qwen2" if has("blk.0.attn_q.bias") and not biased else "llama"
        family = "qwen3" if has("blk.0.attn_q_norm.weight") else family
        config |= {
            "model_type": family,
            "num_key_value_heads": max(kv_heads),
            "head_dim": head_dim,
            "rms_norm_eps": eps,
            "attention_bias": biased,
            "mlp_bias": has("blk.0.ffn_up.bias"),
        }
        return config | self._of_family(config) if name != "llama" or own.get("expert_count") else config

    def _of_family(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """What sets it apart from Llama."""
        own, rope = self.own, config["rope_parameters"]
        families = {theirs: ours for ours, theirs in OWN_ARCHITECTURES.items()}
        family = families.get(self.architecture, config["model_type"])
        family = "granitemoe" if family == "granite" and own.get("expert_count") else family
        found: dict[str, Any] = {"model_type": family} | (
            {"pad_token_id": None} if self.architecture in families else {}
        )
        if experts := own.get("expert_count"):
            found |= {"num_local_experts": experts, "num_experts_per_tok": own["expert_used_count"]}
        if family == "qwen3_moe":
            mlp = own.get("expert_feed_forward_length") or own["feed_forward_length"] // own["expert_used_count"]
            found |= {"moe_intermediate_size": mlp, "norm_topk_prob": True}
        if family.startswith("granite"):
            usual = {"attention.scale": config["head_dim"] ** -0.5}
            found |= {ours: _as_written(own.get(key) or usual.get(key, 1.0)) for ours, key in _GRANITE.items()}
        if family == "phi3":  # llama.cpp ignores its sliding window
            found["original_max_position_embeddings"] = own.get(_ORIGINAL, own["context_length"])
        if family == "gemma3_text":
            window, period = own.get("attention.sliding_window"), own.get("attention.sliding_window_pattern", 6)
            local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10_000.0)}
            sizes = (config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
            found |= {
                "sliding_window": window or own["context_length"],
                "sliding_window_pattern": period if window else 1,
                "rope_parameters": {"full_attention": rope, "sliding_attention": local},
                "query_pre_attn_scalar": round(gemma_score_scale(*sizes) ** -2),
            }
        return found

    def _rope(self, head_dim: int) -> dict[str, Any]:
        base, kind = self.own.get("rope.freq_base", 10_000.0), self.own.get("rope.scaling.type", "linear")
        share = self.own.get("rope.dimension_count", head_dim) / head_dim
        rope = {"rope_type": "default", "rope_theta": base, "partial_rotary_factor": share}
        factor = (
            1.0 if kind == "none" else self.own.get("rope.scaling.factor") or self.own.get("rope.scale_linear") or 1.0
        )
        amplitude, pairs = self.own.get("rope.scaling.attn_factor", 1.0), (int(head_dim * share) // 2,)
        if self.architecture == "phi3" and self.has("rope_factors_long.weight"):
            lists = {f"{x}_factor": self.values(f"rope_factors_{x}.weight", pairs).tolist() for x in ("long", "short")}
            return rope | {"rope_type": "longrope", "attention_factor": amplitude, **lists}
        if kind == "yarn" and not self.has("rope_freqs.weight"):
            context = self.own.get(_ORIGINAL, self.own["context_length"])
            scaling = {"factor": factor, "attention_factor": amplitude * _yarn_amplitude(factor)}
            return rope | {"rope_type": "yarn", "original_max_position_embeddings": context, **scaling}
        if kind not in ("none", "linear") or (factor != 1 and self.has("rope_freqs.weight")):
            raise self.unknown(f"RoPE with {kind} scaling")
        if not self.has("rope_freqs.weight"):
            return rope | ({"rope_type": "linear", "factor": factor} if factor != 1 else {})
        slowed = self.values("rope_freqs.weight", (head_dim // 2,)).double()
        if (rotary := _banded(base, head_dim, slowed)) is None:
            raise self.unknown("rope_freqs that are not Llama 3's")
        short, long = rotary.band or (1, 2)
        band = {"original_max_position_embeddings": long, "low_freq_factor": 1.0, "high_freq_factor": long / short}
        return rope | {"rope_type": "llama3", "factor": rotary.factor, **band}


def _as_written(value: float) -> float:
    """Without the digits that fp32 added."""
    return float(f"{value:.7g}")


def _banded(base: float, head_dim: int, slowed: Tensor) -> Rotary | None:
    """Llama 3's settings that slow the frequencies by these factors. Within the band, two neighbours give the line."""
    plain, factor = frequencies(Rotary(base), head_dim, torch.float64), float(slowed.max())
    if factor == 1:
        return Rotary(base) if (slowed == 1).all() else None
    points = zip((plain / (2 * math.pi)).tolist(), ((1 / slowed - 1 / factor) / (1 - 1 / factor)).tolist(), strict=True)
    for (a, share_a), (b, share_b) in pairwise(points):
        if share_a > share_b and (low := b - share_b * (length := (a - b) / (share_a - share_b))) > 0:
            rotary = Rotary(base, factor, (1 / (low + length), 1 / low))
            if torch.allclose(plain / frequencies(rotary, head_dim, torch.float64), slowed, rtol=1e-4):
                return rotary
    return None
