"""transformers' own models are built from their configs, with no weights."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from functrain import limits
from functrain.errors import InputError
from functrain.models._wrapped.model import ModuleLM
from functrain.models._wrapped.quiet import quietly

_LARGEST_BUFFER = 1 << 26  # entries
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def example_tokens() -> Tensor:
    """Return two rows that differ in their last token alone, so that a trace shows whether the module is causal."""
    return torch.tensor([[5, 9, 4, 11, 7, 6, 13], [5, 9, 4, 11, 7, 6, 8]])


def stock_model(config: Mapping[str, Any]) -> ModuleLM:
    """Return transformers' causal language model for the contents of a `config.json`."""
    return _stock_model(json.dumps(config))


@lru_cache(maxsize=8)
def _stock_model(config_text: str) -> ModuleLM:
    config = json.loads(config_text)
    with (
        torch.random.fork_rng(devices=[]),
        register_module_parameter_registration_hook(_on_meta_device),
        _NothingLarge(),
    ):
        module = build(config)
    parameters = sum(parameter.numel() for parameter in module.parameters())
    if parameters > limits.PARAMETERS:
        raise InputError(
            f"The model's config comes to {parameters:,} parameters, and the limit is {limits.PARAMETERS:,}."
        )
    with quietly():
        model = ModuleLM.of(module, example_tokens(), config)
    if not model.wiring.is_causal:
        raise InputError(f"With this config, {model} is no causal language model: its tokens see those after them.")
    return model


def with_text_settings(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with changes to its language model, whose settings stand apart if the model has a tower."""
    if isinstance(config.get("text_config"), Mapping):
        repeated = {name: value for name, value in changes.items() if name in config}
        return {**config, **repeated, "text_config": {**config["text_config"], **changes}}
    return {**config, **changes}


class _NothingLarge(TorchFunctionMode):
    """A parameter is allocated before it is registered, and one of several GB may be more than the machine allows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros):
            hollow = func(*args, **kwargs | {"device": "meta"})
            if hollow.numel() > _LARGEST_BUFFER:
                return hollow
        return func(*args, **kwargs)


def _on_meta_device(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """Unlike `torch.device("meta")`, this leaves buffers real. No file holds RoPE's frequencies, for example."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


def build(config: Mapping[str, Any]) -> Any:
    """Return transformers' module for a config, with fresh fp32 weights. No code but transformers' own is run."""
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    model_type = str(config.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        reason = (
            "needs the remote code in its auto_map, which functrain never runs"
            if config.get("auto_map")
            else "is unknown"
        )
        raise InputError(
            f"The model's config has model_type = {model_type!r}, which {reason}. "
            "A newer transformers may have it built in."
        )
    try:
        with quietly():
            settings = CONFIG_MAPPING[model_type].from_dict(json.loads(json.dumps(config), object_hook=with_infinities))
            for part in (settings, settings.get_text_config()):
                for flag in _EXTRA_OUTPUTS:
                    if getattr(part, flag, False):
                        setattr(part, flag, False)
            # Some families with a vision tower, such as Mistral 3, have no class for text alone.
            needs_tower = type(settings) not in AutoModelForCausalLM._model_mapping
            has_tower = type(settings) in AutoModelForImageTextToText._model_mapping
            auto: Any = AutoModelForImageTextToText if needs_tower and has_tower else AutoModelForCausalLM
            module = auto.from_config(settings, dtype=torch.float32, trust_remote_code=False)
            module.set_experts_implementation("eager")
            return module.eval()
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")  # A validator's first line gives only its own name.
        raise InputError(
            f"transformers cannot build a causal language model from this {model_type} config: {cause[:300]}."
        ) from error


def with_infinities(entry: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry
