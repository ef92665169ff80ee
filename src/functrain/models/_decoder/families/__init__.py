"""Each family maps one Hugging Face architecture onto the decoder. This module looks them up by `model_type`."""

from typing import Any

from functrain.errors import InputError, require_among
from functrain.models._decoder.families._family import Family
from functrain.models._decoder.families._settings import HFConfig, UnimplementedError, setting
from functrain.models._decoder.families._sizes import SIZES
from functrain.models._decoder.families.connectome import CONNECTOME, MODEL_TYPE
from functrain.models._decoder.families.gemma3 import GEMMA3
from functrain.models._decoder.families.gpt2 import GPT2
from functrain.models._decoder.families.granite import GRANITE, GRANITE_4, GRANITE_MOE
from functrain.models._decoder.families.llama import LLAMA
from functrain.models._decoder.families.mixtral import MIXTRAL
from functrain.models._decoder.families.neox import NEOX
from functrain.models._decoder.families.olmo2 import OLMO2
from functrain.models._decoder.families.opt import OPT
from functrain.models._decoder.families.phi3 import PHI3
from functrain.models._decoder.families.qwen3_moe import QWEN3_MOE
from functrain.models._decoder.families.smollm3 import SMOLLM3
from functrain.models._decoder.model import Decoder

__all__ = ["FAMILIES", "SIZES", "decoder", "family_of", "hf_config", "is_implemented"]

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "gpt2": GPT2,
    "opt": OPT,
    "gpt_neox": NEOX,
    "gemma3_text": GEMMA3,
    "phi3": PHI3,
    "olmo2": OLMO2,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "granitemoehybrid": GRANITE_4,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "granitemoe": GRANITE_MOE,
    MODEL_TYPE: CONNECTOME,
}


def decoder(config: str | HFConfig) -> Decoder:
    """Return the decoder for a built-in size, or for the contents of a Hugging Face `config.json`."""
    if isinstance(config, str):
        require_among("built-in size", config, SIZES)
        config = SIZES[config]
    if config.get("model_type") not in FAMILIES:
        raise InputError(
            f"The model's config has model_type = {config.get('model_type')!r}, and functrain's decoder implements "
            f"{', '.join(FAMILIES)}. Other architectures work with diagnose, eval and from_module."
        )
    setting(config, "quantization_config", [None])
    # `auto_map` names custom code. Phi-3's published configs still have it, though transformers has taken that code in.
    if config["model_type"] != "phi3":
        setting(config, "auto_map", [None])
    return Decoder(FAMILIES[config["model_type"]].read_config(config))


def is_implemented(config: HFConfig) -> bool:
    """Tell whether the decoder computes this model. A config that is invalid raises an `InputError`."""
    if config.get("model_type") not in FAMILIES:
        return False
    try:
        FAMILIES[config["model_type"]].read_config(config)
    except UnimplementedError:
        return False
    return True


def family_of(model: Decoder) -> Family:
    """Return the model's family. A `Config` may name an unknown one, which is an error only once it must be stored."""
    require_among("family", model.config.family, FAMILIES)
    return FAMILIES[model.config.family]


def hf_config(model: Decoder, original: HFConfig) -> dict[str, Any]:
    """Return the `original` Hugging Face config that `model` came from, updated to its present family and sizes."""
    return family_of(model).write_config(original, model.config)
