"""A GGUF file's metadata is read as a Hugging Face config."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.io._gguf.architecture import FIXED_ARCHITECTURES, gemma_score_scale, yarn_amplitude
from functrain.models import Rotary
from functrain.models._decoder.layers import frequencies

_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_NOT_IMPLEMENTED = (
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "final_logit_softcapping",
    "expert_shared_feed_forward_length",
)
_GRANITE_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
_FAMILY_OF = {architecture: family for family, architecture in reversed(FIXED_ARCHITECTURES.items())}
"""Where two families share an architecture, a file is read as the first."""


class LayerSizes(NamedTuple):
    """Each list has one size for each layer."""

    mlp: list[int]
    heads: list[int]
    kv_heads: list[int]


@dataclass(frozen=True)
class Settings:
    """These are the settings of a file that is being read. Some are told only by which tensors it has."""

    architecture: str
    fields: Mapping[str, Any]
    """Their keys are without the architecture's prefix."""
    has_tensor: Callable[[str], bool]
    read_tensor: Callable[[str, tuple[int, ...]], Tensor]
    """It returns a tensor of the file, which must have this shape."""
    not_implemented: Callable[[str], InputError]

    def layer_sizes(self) -> LayerSizes:
        mlp = self._by_layer("feed_forward_length")
        heads = self._by_layer("attention.head_count")
        kv_heads = self._by_layer("attention.head_count_kv") if "attention.head_count_kv" in self.fields else heads
        return LayerSizes(mlp, heads, kv_heads)

    def _by_layer(self, key: str) -> list[int]:
        value = self.fields[key]
        sizes = value if isinstance(value, list) else [value] * self.fields["block_count"]
        if 0 in sizes:
            raise self.not_implemented(f"a layer whose {key} is 0")
        return sizes

    def config(self) -> dict[str, Any]:
        """Return the Hugging Face config, apart from the vocabulary. Where layers differ, it has the widest sizes."""
        fields = self.fields
        self._require_implemented()
        sizes = self.layer_sizes()
        width = fields["embedding_length"]
        eps = as_written(fields.get("attention.layer_norm_rms_epsilon") or fields["attention.layer_norm_epsilon"])
        config: dict[str, Any] = {"tie_word_embeddings": not self.has_tensor("output.weight")}
        if self.architecture in ("gpt2", "mpt"):
            return config | {
                "model_type": "gpt2",
                "n_positions": fields["context_length"],
                "n_layer": fields["block_count"],
                "n_embd": width,
                "n_head": sizes.heads[0],
                "n_inner": sizes.mlp[0],
                "layer_norm_epsilon": eps,
                "activation_function": "relu" if self.architecture == "mpt" else "gelu_new",
            }

        head_dim = fields.get("attention.key_length", width // sizes.heads[0])
        largest_group = max(heads // kv_heads for heads, kv_heads in zip(sizes.heads, sizes.kv_heads, strict=False))
        config |= {
            "max_position_embeddings": fields["context_length"],
            "num_hidden_layers": fields["block_count"],
            "hidden_size": width,
            "intermediate_size": max(sizes.mlp),
            "rope_parameters": self._rope(head_dim),
            "num_attention_heads": max(sizes.kv_heads) * largest_group,
        }
        if self.architecture == "gptneox":
            return config | {
                "model_type": "gpt_neox",
                "layer_norm_eps": eps,
                "use_parallel_residual": fields["use_parallel_residual"],
            }

        config |= {
            "model_type": self._family(),
            "num_key_value_heads": max(sizes.kv_heads),
            "head_dim": head_dim,
            "rms_norm_eps": eps,
            "attention_bias": self._has_llamas_attention_bias(),
            "mlp_bias": self.has_tensor("blk.0.ffn_up.bias"),
        }
        return config | self._beyond_llama(config)

    def _require_implemented(self) -> None:
        for key in _NOT_IMPLEMENTED:
            if self.fields.get(key):
                raise self.not_implemented(f"{key} = {self.fields[key]}")
        if self.architecture == "olmo2" and self.fields.get("attention.sliding_window"):
            raise self.not_implemented("the sliding layers of OLMo 3")
        if self._is_granite_without_rope() and self.fields.get("expert_count"):
            raise self.not_implemented("a Granite MoE without RoPE")

    def _is_granite_without_rope(self) -> bool:
        """In Granite's architectures, llama.cpp takes this key as the switch for RoPE."""
        return self.architecture.startswith("granite") and not self.fields.get("rope.scaling.finetuned", True)

    def _has_llamas_attention_bias(self) -> bool:
        """Tell whether the biases are those of a Llama with `attention_bias`, and not those of a Qwen2.

        Qwen2 has biases on q, k and v alone, so one on the attention output or in the MLP too marks a Llama.
        """
        if self.has_tensor("blk.0.attn_output.bias"):
            return True
        return self.has_tensor("blk.0.attn_q.bias") and self.has_tensor("blk.0.ffn_up.bias")

    def _has_fixed_family(self) -> bool:
        """Tell whether the architecture implies one Hugging Face family.

        `llama` implies Mixtral if the file has experts, and otherwise serves several families.
        """
        if self.architecture == "llama":
            return bool(self.fields.get("expert_count"))
        return self.architecture in _FAMILY_OF

    def _family(self) -> str:
        if self.architecture == "granite" and self.fields.get("expert_count"):
            return "granitemoe"
        if self._is_granite_without_rope():
            return "granitemoehybrid"
        if self._has_fixed_family():
            return _FAMILY_OF[self.architecture]
        if self.has_tensor("blk.0.attn_q_norm.weight"):
            return "qwen3"
        if self.has_tensor("blk.0.attn_q.bias") and not self._has_llamas_attention_bias():
            return "qwen2"
        return "llama"

    def _beyond_llama(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries by which this family's config differs from Llama's."""
        fields = self.fields
        family = config["model_type"]
        entries: dict[str, Any] = {}
        if self._has_fixed_family():
            entries["pad_token_id"] = None
        if experts := fields.get("expert_count"):
            entries["num_local_experts"] = experts
            entries["num_experts_per_tok"] = fields["expert_used_count"]
        if family == "qwen3_moe":
            mlp = (
                fields.get("expert_feed_forward_length") or fields["feed_forward_length"] // fields["expert_used_count"]
            )
            entries["moe_intermediate_size"] = mlp
            entries["norm_topk_prob"] = True
        if family.startswith("granite"):
            for name, key in _GRANITE_KEYS.items():
                default = config["head_dim"] ** -0.5 if key == "attention.scale" else 1.0
                entries[name] = as_written(fields.get(key) or default)
        if family == "granitemoehybrid":
            entries["layer_types"] = ["attention"] * config["num_hidden_layers"]
            entries["shared_intermediate_size"] = config["intermediate_size"]
            entries["num_local_experts"] = entries["num_experts_per_tok"] = 0
        if family == "phi3":  # llama.cpp ignores its sliding window, so the config gets none.
            entries["original_max_position_embeddings"] = fields.get(_ORIGINAL_CONTEXT, fields["context_length"])
        if family == "gemma3_text":
            entries |= self._gemma(config)
        return entries

    def _gemma(self, config: Mapping[str, Any]) -> dict[str, Any]:
        window = self.fields.get("attention.sliding_window")
        period = self.fields.get("attention.sliding_window_pattern", 6)
        sliding_rope = {"rope_type": "default", "rope_theta": self.fields.get("rope.freq_base_swa", 10_000.0)}
        score_scale = gemma_score_scale(
            config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"], config["head_dim"]
        )
        return {
            "sliding_window": window or self.fields["context_length"],
            "sliding_window_pattern": period if window else 1,
            "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding_rope},
            "query_pre_attn_scalar": round(score_scale**-2),
        }

    def _rope(self, head_dim: int) -> dict[str, Any]:
        fields = self.fields
        base = fields.get("rope.freq_base", 10_000.0)
        share = fields.get("rope.dimension_count", head_dim) / head_dim
        rope = {"rope_type": "default", "rope_theta": base, "partial_rotary_factor": share}

        scaling = fields.get("rope.scaling.type", "linear")
        stored_factor = fields.get("rope.scaling.factor") or fields.get("rope.scale_linear") or 1.0
        factor = 1.0 if scaling == "none" else stored_factor
        amplitude = fields.get("rope.scaling.attn_factor", 1.0)
        has_slowdowns = self.has_tensor("rope_freqs.weight")
        if self.architecture == "phi3" and self.has_tensor("rope_factors_long.weight"):
            pairs = int(head_dim * share) // 2
            return rope | {
                "rope_type": "longrope",
                "attention_factor": amplitude,
                "long_factor": self.read_tensor("rope_factors_long.weight", (pairs,)).tolist(),
                "short_factor": self.read_tensor("rope_factors_short.weight", (pairs,)).tolist(),
            }
        if scaling == "yarn" and not has_slowdowns:
            return rope | {
                "rope_type": "yarn",
                "original_max_position_embeddings": fields.get(_ORIGINAL_CONTEXT, fields["context_length"]),
                "factor": factor,
                "attention_factor": amplitude * yarn_amplitude(factor),
            }
        if scaling not in ("none", "linear") or (factor != 1 and has_slowdowns):
            raise self.not_implemented(f"RoPE with {scaling} scaling")
        if has_slowdowns:
            return rope | self._llama3_scaling(base, head_dim)
        if factor != 1:
            return rope | {"rope_type": "linear", "factor": factor}
        return rope

    def _llama3_scaling(self, base: float, head_dim: int) -> dict[str, Any]:
        """Recover the settings of Llama 3's RoPE scaling.

        The file holds only the factor by which each frequency is slowed down, so the settings are fitted to those
        factors.
        """
        slowdowns = self.read_tensor("rope_freqs.weight", (head_dim // 2,)).double()
        rotary = _fitted_rotary(base, head_dim, slowdowns)
        if rotary is None:
            raise self.not_implemented("rope_freqs that are not Llama 3's")
        short_wavelength, long_wavelength = rotary.band or (1, 2)
        return {
            "rope_type": "llama3",
            "factor": rotary.factor,
            "original_max_position_embeddings": long_wavelength,
            "low_freq_factor": 1.0,
            "high_freq_factor": long_wavelength / short_wavelength,
        }


def as_written(value: float) -> float:
    """Return the value without the digits that storing it in fp32 has added."""
    return float(f"{value:.7g}")


def _fitted_rotary(base: float, head_dim: int, slowdowns: Tensor) -> Rotary | None:
    """Return the settings of Llama 3's scaling that give these slowdowns, if there are any.

    Each frequency is a blend of its plain and its fully slowed value. Within the band, the plain value's share is
    linear in the frequency, so two neighbours there give the line, and with it the band's two ends.
    """
    factor = float(slowdowns.max())
    if factor == 1:
        return Rotary(base) if (slowdowns == 1).all() else None
    plain = frequencies(Rotary(base), head_dim, torch.float64)
    turns_per_token = (plain / (2 * math.pi)).tolist()
    plain_shares = ((1 / slowdowns - 1 / factor) / (1 - 1 / factor)).tolist()
    for (fast, fast_share), (slow, slow_share) in pairwise(zip(turns_per_token, plain_shares, strict=True)):
        if not fast_share > slow_share:
            continue
        band_width = (fast - slow) / (fast_share - slow_share)
        lowest = slow - slow_share * band_width
        if lowest > 0:
            rotary = Rotary(base, factor, (1 / (lowest + band_width), 1 / lowest))
            if torch.allclose(plain / frequencies(rotary, head_dim, torch.float64), slowdowns, rtol=1e-4):
                return rotary
    return None
