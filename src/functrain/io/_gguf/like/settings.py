"""What is copied from the converter's file must still be true of the model: its settings, and RoPE's factors."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from functrain.io._described import checked_config
from functrain.io._gguf.header import StoredTensor
from functrain.io._gguf.like.entries import MismatchError, values_of
from functrain.models import Decoder, ModuleLM
from functrain.models._bundle import Bundle
from functrain.models._decoder.layers import frequencies

ROPE_TENSORS = {
    "rope_freqs.weight": ("llama3", "proportional"),
    "rope_factors_long.weight": ("longrope", "su"),
    "rope_factors_short.weight": ("longrope", "su"),
}
"""The converter computes these from the config, for these types of RoPE."""

_EPS = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
_CONFIG_NAMES = {
    "attention.head_count": ("num_attention_heads", "n_head", "n_heads"),
    "attention.layer_norm_epsilon": _EPS,
    "attention.layer_norm_rms_epsilon": _EPS,
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_used_count": ("num_experts_per_tok", "num_experts_per_token", "top_k_experts"),
    "rope.freq_base": ("rope_theta",),
    "rope.scaling.factor": ("factor",),
}
"""These settings change what a model computes, and no weight shows them. A config has each under one of these names."""


class Settings:
    """This compares a file's settings with those in a model's config."""

    def __init__(self, bundle: Bundle, architecture: str, fields: Mapping[str, gguf.GGUFValue]) -> None:
        self._model = bundle.model
        config = checked_config(bundle.model, bundle.config) if isinstance(bundle.model, Decoder) else bundle.config
        self._config = list(_flattened(config))
        prefix = f"{architecture}."
        self.of_file = {
            key.removeprefix(prefix): field.value for key, field in fields.items() if key.startswith(prefix)
        }

    def _configured(self, *names: str) -> list[Any]:
        return [value for name, value in self._config if name in names and value is not None]

    def possible_factors(self) -> list[float]:
        """Return what the converter may have multiplied a matrix by: a multiplier of the config, or a product of two.

        llama.cpp itself applies a multiplier that the file's metadata has. No other factor is ever learnt, since it
        could as well be a change that the user has made to the weights.
        """
        multipliers = set()
        for name, value in self._config:
            if name.endswith(("_multiplier", "_multipliers")) and "dim" not in name:
                multipliers |= {*_numbers(value if isinstance(value, list) else [value])}
        recorded = [1, *(value for value in self.of_file.values() if isinstance(value, float))]
        folded = [multiplier for multiplier in multipliers if not _is_among(multiplier, recorded)]
        return sorted({first * second for first in folded for second in (1.0, *folded)})

    def require_same(self, tensors: Mapping[str, StoredTensor]) -> None:
        for key, names in _CONFIG_NAMES.items():
            if key == "rope.freq_base" and self._configured("alpha"):  # The converter then raises the base itself.
                continue
            configured = _numbers(self._configured(*names))
            for value in _numbers([self.of_file.get(key)]):
                if configured and not _is_among(value, configured):
                    raise MismatchError(f"has {key} = {value:g}, and the model's config has {configured[0]:g}")
        self._require_same_rope(tensors)

    def _require_same_rope(self, tensors: Mapping[str, StoredTensor]) -> None:
        types = {value for value in self._configured("rope_type", "type") if isinstance(value, str)}
        for scaling in ("linear", "yarn"):
            is_in_file = self.of_file.get("rope.scaling.type") == scaling
            if (scaling in types) != is_in_file and self._configured("factor") != [1]:
                raise MismatchError(f"{'has' if is_in_file else 'lacks'} RoPE's {scaling} scaling, unlike the model")
        for name, its_types in ROPE_TENSORS.items():
            if name in tensors and not self._is_true(name, values_of(tensors[name]).float().flatten()):
                raise MismatchError(f"has {name}, which no longer matches the model's RoPE")
            if name not in tensors and types & {*its_types}:
                raise MismatchError(f"lacks {name}, which the model's RoPE needs")

    def _is_true(self, name: str, slowdowns: Tensor) -> bool:
        if name == "rope_freqs.weight":
            plain = self.of_file.get("rope.freq_base", 1e4) ** -(torch.arange(len(slowdowns)) / len(slowdowns))
            stored = plain / slowdowns
            candidates = list(self._frequencies())
        else:
            stored = slowdowns
            lists = self._configured("long_factor" if "long" in name else "short_factor")
            candidates = [torch.tensor(factors) for factors in lists]
        return any(
            candidate.shape == stored.shape and torch.allclose(candidate.float(), stored, rtol=1e-4, atol=1e-20)
            for candidate in candidates
        )

    def _frequencies(self) -> Iterator[Tensor]:
        model = self._model
        if isinstance(model, Decoder) and model.config.rotary:
            yield frequencies(model.config.rotary, model.config.head_dim, torch.float32)
        elif isinstance(model, ModuleLM):
            buffers = model.skeleton.root.named_buffers()
            yield from (buffer.cpu() for name, buffer in buffers if name.endswith("inv_freq"))


def _flattened(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each setting of the language model, at any depth."""
    for name, value in (config.get("text_config") or config).items():
        if isinstance(value, Mapping):
            yield from _flattened(value)
        else:
            yield name, value


def _numbers(values: list[Any]) -> list[float]:
    """Return the positive numbers. Both a config and a file say with 0 that a setting does not apply."""
    return [value for value in values if type(value) in (int, float) and value > 0]


def _is_among(value: float, others: list[float]) -> bool:
    return any(math.isclose(value, other, rel_tol=1e-5) for other in others)
