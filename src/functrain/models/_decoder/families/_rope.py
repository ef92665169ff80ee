"""This module reads the settings of rotary position embeddings (RoPE) from a Hugging Face config."""

import math
from dataclasses import replace

from functrain.errors import InputError
from functrain.models._decoder.config import LongRope, Rotary, Yarn
from functrain.models._decoder.families._settings import HFConfig, number, section, sequence, setting, wrong_value

_USUAL_TYPES = ["default", "linear", "llama3", "yarn"]
_PHI3_TYPES = ["default", "longrope", "su", "yarn"]  # The last two are Phi-3's earlier names for LongRoPE.


def read_rotary(hf: HFConfig, *, partial: bool = False) -> Rotary:
    """Read a RoPE of the type default, linear, llama3 or yarn.

    With `partial`, the config must say what share of each head's channels is rotated.
    """
    rope = _flattened(hf)
    rope_type = setting(rope, "rope_type", _USUAL_TYPES)
    plain = _read_plain(rope, partial)
    if rope_type == "linear":
        return replace(plain, factor=_positive(rope, "factor"))
    if rope_type == "llama3":
        return _scaled_as_llama3(plain, rope)
    if rope_type == "yarn":
        return _scaled_by_yarn(plain, hf, rope)
    return plain


def read_phi3_rotary(hf: HFConfig, head_dim: int) -> Rotary:
    """Read a partial RoPE that is plain or scaled by LongRoPE."""
    rope = _flattened(hf)
    rope_type = setting(rope, "rope_type", _PHI3_TYPES)
    plain = _read_plain(rope, partial=True)
    return plain if rope_type == "default" else _scaled_by_long_rope(plain, hf, rope, head_dim)


def _flattened(hf: HFConfig) -> HFConfig:
    """Return the config with the values of its RoPE section moved to the top level."""
    # transformers 5 writes `rope_parameters`. Version 4 wrote `rope_scaling`, and at first `type` for `rope_type`.
    rope_section = section(hf, "rope_scaling") or section(hf, "rope_parameters")
    return {**hf, "rope_type": rope_section.get("type"), **rope_section}


def _positive(rope: HFConfig, name: str, default: float | None = None) -> float:
    if default is None and name not in rope:
        raise InputError(f"The model's config has rope_type = {rope['rope_type']!r}, but not its {name!r}.")
    value = number(rope, name, default)
    if value == 0:
        raise wrong_value(name, value, "above zero")
    return value


def _read_plain(rope: HFConfig, partial: bool) -> Rotary:
    share = number(rope, "partial_rotary_factor") if partial else setting(rope, "partial_rotary_factor", [1.0])
    if share > 1:
        raise wrong_value("partial_rotary_factor", share, "at most 1")
    return Rotary(base=_positive(rope, "rope_theta", 10_000), share=share)


def _scaled_as_llama3(plain: Rotary, rope: HFConfig) -> Rotary:
    context = _positive(rope, "original_max_position_embeddings")
    high = _positive(rope, "high_freq_factor")
    low = _positive(rope, "low_freq_factor")
    if high <= low:
        raise wrong_value("high_freq_factor", high, "above low_freq_factor")
    return replace(plain, factor=_positive(rope, "factor"), band=(context / high, context / low))


def _context_and_factor(hf: HFConfig, rope: HFConfig) -> tuple[float, float]:
    """Return the context length that the model was first trained with, and the factor by which it was extended."""
    extended_context = _positive(rope, "max_position_embeddings", 2048)
    # transformers lets the value at the top level win over the one in the RoPE section.
    name = "original_max_position_embeddings"
    context = number(hf, name, 0) or _positive(rope, name, extended_context)
    return context, _positive(rope, "factor", extended_context / context)


def _scaled_by_yarn(plain: Rotary, hf: HFConfig, rope: HFConfig) -> Rotary:
    context, factor = _context_and_factor(hf, rope)

    def amplitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    mscale = number(rope, "mscale", 0)
    mscale_all_dim = number(rope, "mscale_all_dim", 0)
    default_amplitude = amplitude(mscale) / amplitude(mscale_all_dim) if mscale and mscale_all_dim else amplitude(1)
    yarn = Yarn(
        context,
        fast=_positive(rope, "beta_fast", 32),
        slow=_positive(rope, "beta_slow", 1),
        truncate=bool(rope.get("truncate", True)),
    )
    if plain.base == 1:  # YaRN divides by the logarithm of the base.
        raise wrong_value("rope_theta", plain.base, "other than 1")
    return replace(plain, factor=factor, yarn=yarn, amplitude=_positive(rope, "attention_factor", default_amplitude))


def _scaled_by_long_rope(plain: Rotary, hf: HFConfig, rope: HFConfig, head_dim: int) -> Rotary:
    context, factor = _context_and_factor(hf, rope)
    context = int(context)
    pairs = int(head_dim * plain.share) // 2

    def factor_by_pair(name: str) -> tuple[float, ...]:
        factors = tuple(number({name: value}, name) for value in sequence(rope, name))
        if len(factors) != pairs or 0 in factors:
            raise wrong_value(name, rope.get(name), f"a list of {pairs} numbers above zero")
        return factors

    long = LongRope(context, factor_by_pair("short_factor"), factor_by_pair("long_factor"))
    default_amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(context, 2)))
    return replace(plain, long=long, amplitude=number(rope, "attention_factor", default_amplitude))
