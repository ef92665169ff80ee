"""The layouts of transformers' own models. Each family that the decoder does not compute has a table."""

from collections.abc import Callable
from typing import Any

from functrain.errors import InputError
from functrain.io._gguf.families.as_decoder import layout_as_decoder
from functrain.io._gguf.families.gemma4 import gemma4
from functrain.io._gguf.families.gpt_oss import gpt_oss
from functrain.io._gguf.families.granite import granite
from functrain.io._gguf.families.lfm2 import lfm2
from functrain.io._gguf.families.ministral3 import ministral3
from functrain.io._gguf.families.qwen3_5 import qwen3_5
from functrain.io._gguf.families.table import Table, layout_from
from functrain.io._gguf.layout import Layout
from functrain.models import ModuleLM
from functrain.models._decoder.families import is_implemented
from functrain.tree import Params

TABLES: dict[str, Callable[[Any], Table]] = {
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "gemma4_text": gemma4,
    "lfm2": lfm2,
    "gpt_oss": gpt_oss,
    "granitemoehybrid": granite,
    "ministral3": ministral3,
}
"""The key is the language model's type. Each function takes transformers' config of that language model."""

_OF_WHOLE_MODEL = ("bos_token_id", "eos_token_id", "dtype")


def family_layout(model: ModuleLM, params: Params) -> Layout:
    """Return the layout of a stock model's file, or raise if functrain knows none."""
    if is_implemented(model.config or {}):
        return layout_as_decoder(model, params)
    settings = _text_settings(model)
    if settings.model_type not in TABLES:
        raise InputError(
            f"functrain has no GGUF layout for {model}. If llama.cpp knows this family, give `--gguf-like` a 16-bit "
            "GGUF that its converter made of the model. Or choose a server's format, such as w4a16."
        )
    return layout_from(TABLES[settings.model_type](settings), settings, model)


def text_config(model: ModuleLM) -> dict[str, Any] | None:
    """Return the `config.json` of the language model without any tower. A file that reads as the decoder needs none."""
    config = dict(model.config or {})
    if is_implemented(config):
        return None
    if "text_config" in config:
        config = config["text_config"] | {name: config[name] for name in _OF_WHOLE_MODEL if config.get(name)}
    return config | {"model_type": _text_settings(model).model_type, "tie_word_embeddings": model.head_name == "embed"}


def _text_settings(model: ModuleLM) -> Any:
    settings: Any = model.skeleton.root.config
    return settings.get_text_config()
