"""A model is described in JSON by its Hugging Face config and its overlays.

If no such config describes it exactly, it is the user's own, and its architecture is described too.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from functrain import models, quant
from functrain.errors import InputError
from functrain.io._architecture import (
    Architecture,
    architecture_from_json,
    architecture_to_json,
    name_of_model,
    needs_code,
)
from functrain.io._sharing import without_paths
from functrain.models import Bundle, Decoder, Model, ModuleLM
from functrain.models._decoder.families import hf_config, is_implemented
from functrain.models._overlay import Overlay, Stack
from functrain.models._protocol import SomeModel
from functrain.models._wrapped.stock import stock_model
from functrain.quant._format import with_overlays
from functrain.quant._table import is_users_grid

FORMAT = 3
"""A description has this format if its model is wrapped or the user's own, and otherwise 1 or 2."""
_ADVICE = "`save` writes it to a folder for functrain alone."
_ONLY_FOR_FRESH_WEIGHTS = ("init_std", "depth_scaled_init")


def described(bundle: Bundle) -> dict[str, Any]:
    """Return all of a bundle but its tensors and files. It raises if that would load as another model."""
    model = bundle.model
    require_usual_linear(model)
    description = {"stored_dtype": bundle.stored_dtype, "frozen": bundle.frozen} | overlays_to_json(model)
    if is_own(bundle):
        config = without_paths(bundle.config)
        return description | {"format": FORMAT, "config": config, "architecture": architecture_to_json(model)}
    if isinstance(model, ModuleLM):  # It says so, since the decoder may compute the same config under other names.
        return description | {"format": FORMAT, "config": _with_tagged_infinities(model.config), "wrapped": True}
    return description | {"config": checked_config(bundle.decoder, bundle.config)}


def _with_tagged_infinities(config: Any) -> Any:
    """Write infinities as transformers 5 does, since strict JSON has none. Mamba's configs have one as a limit."""
    return json.loads(json.dumps(config), parse_constant=lambda name: {"__float__": name})


def model_from_json(saved: Mapping[str, Any], given: Architecture | None, place: object) -> Model | None:
    """Rebuild the model from `saved`, which is the result of `described`, and which messages say is in `place`.

    If the model has code of the user's, it or its class must be `given`, or else the result is None.
    """
    if "architecture" in saved:
        if given is None and needs_code(saved["architecture"]):
            return None
        return overlays_from_json(architecture_from_json(saved["architecture"], given or Decoder, place), saved)
    refuse_own_code(given, place)
    return overlays_from_json(described_by_config(saved), saved)


def described_by_config(saved: Mapping[str, Any]) -> Model:
    """Return the model without its overlays, from a description that has no `architecture`."""
    config = saved["config"]
    return models.decoder(config) if is_implemented(config) and not saved.get("wrapped") else stock_model(config)


def refuse_own_code(given: Architecture | None, place: object) -> None:
    """Raise if the user hands back code for a model that has none, since that code would not be run."""
    if given is None or given is Decoder or (isinstance(given, Model) and not _code_reason(given)):
        return
    name = given.__name__ if isinstance(given, type) else name_of_model(given)
    raise InputError(f"{place} holds a model with no code of your own, and not this {name}. Load it without that.")


def is_own(bundle: Bundle) -> bool:
    """Tell whether the model is the user's own, which only functrain's own folder and checkpoints can hold."""
    return bool(own_reason(bundle))


def own_folder_reason(bundle: Bundle) -> str:
    """Say why only functrain's own folder holds this model as it is. The text is empty if another folder does."""
    model = bundle.model
    overlays = [overlay for name in model.overlayable for overlay in model.overlays.of(name)]
    grids = [overlay.number for overlay in overlays if isinstance(overlay, quant.Grid) and is_users_grid(overlay)]
    return own_reason(bundle) or (f"No other program has the grid {grids[0]}." if grids else "")


def own_reason(bundle: Bundle) -> str:
    """Say why no Hugging Face config describes this model. The text is empty if one does."""
    return _own_reason(bundle.model, bundle.config)


def _own_reason(model: Model, source: Mapping[str, Any]) -> str:
    return _code_reason(model) or (_config_reason(model, source) if isinstance(model, Decoder) else "")


def _code_reason(model: Model) -> str:
    name = type(model).__name__
    if isinstance(model, ModuleLM):
        return "" if model.is_stock else f"No other program has the code of {model.name}."
    if not isinstance(model, Decoder):
        return f"No other program has the code of {name}."
    if model.replaced_members:
        return f"No other program has the {model.replaced_members[0]} of {name}."
    return "No other program has this model's activation function." if callable(model.config.activation) else ""


def _config_reason(model: Decoder, source: Mapping[str, Any]) -> str:
    try:
        loaded = models.decoder(hf_config(model, source)).config
    except InputError as error:
        return f"No Hugging Face config describes this model. {error}"
    for field in fields(loaded):
        value = getattr(model.config, field.name)
        if field.name not in _ONLY_FOR_FRESH_WEIGHTS and value != getattr(loaded, field.name):
            return f"A {loaded.family} config cannot say that {field.name} is {value}."
    return ""


def refuse_own(bundle: Bundle, format: str) -> None:
    """Raise if the model is the user's own. `format` names what was asked for, such as `A GGUF file`."""
    if reason := own_reason(bundle):
        raise InputError(f"{format} cannot hold this model. {reason} {_ADVICE}")


def checked_config(model: Decoder, source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the Hugging Face config that loads as this model, with no local path in it.

    `source` is the config that the model was loaded from.
    """
    if reason := _own_reason(model, source):
        raise InputError(f"This format cannot hold the model. {reason} {_ADVICE}")
    require_usual_linear(model)
    return without_paths(hf_config(model, source))


def require_usual_linear(model: Model) -> None:
    if isinstance(model, Decoder) and model.linear is not models.linear and model.linear is not model.overlays:
        raise InputError(
            "No file can hold this model's own `linear`. Write it as an overlay, or put back the usual one."
        )


def require_declared_biases(model: Decoder, params: Mapping[str, Any]) -> None:
    biases = {f"{name}.bias" for name in model.in_blocks}
    if undeclared := (biases & params.keys()) - model.axes.patterns.keys():
        raise InputError(f"The model computes with {min(undeclared)}, and its config has no place for that bias.")


def overlays_to_json(model: Model) -> dict[str, Any]:
    """Describe the overlays in the oldest format that holds them. Format 1 knows only the named formats."""
    if type(model.linear) is quant.Format:  # The name of a subclass would load as the plain format.
        return {"format": 1, "quantization": asdict(model.linear)}
    stacks = {name: model.overlays.of(name) for name in model.overlayable if model.overlays.of(name)}
    return {"format": 2, "overlays": stacks_to_json(stacks)} if stacks else {"format": 1}


def overlays_from_json(model: SomeModel, saved: Mapping[str, Any]) -> SomeModel:
    if saved.get("quantization"):
        return model.with_linear(quant.Format(**saved["quantization"]))
    stacks = stacks_from_json(saved.get("overlays", {}))
    return with_overlays(model, stacks) if stacks or model.linear is model.overlays else model


def stacks_to_json(stacks: Mapping[str, Stack]) -> dict[str, Any]:
    return {name: [_overlay_to_json(overlay) for overlay in stack] for name, stack in stacks.items()}


def stacks_from_json(saved: Any) -> dict[str, Stack]:
    try:
        return {name: tuple(map(_overlay_from_json, stack)) for name, stack in saved.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"The model's overlays are damaged, or their classes have changed: {error}.") from error


def _overlay_to_json(overlay: Overlay) -> dict[str, Any]:
    saved = {"type": type(overlay).__name__, "fields": json.loads(json.dumps(vars(overlay), default=repr))}
    if vars(_overlay_from_json(saved)) != vars(overlay):
        raise InputError(f"JSON cannot hold the fields of {overlay}. Keep to numbers, strings and tuples of them.")
    return saved


def _overlay_from_json(saved: Mapping[str, Any]) -> Overlay:
    """Build an overlay of the newest class with that name. Nothing is imported."""
    classes = {subclass.__name__: subclass for subclass in _subclasses(Overlay)}
    if saved["type"] not in classes:
        raise InputError(f"The model has overlays of the class {saved['type']}. Load it where that class is defined.")
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in saved["fields"].items()}
    return classes[saved["type"]](**values)


def _subclasses(base: type[Overlay]) -> Iterator[type[Overlay]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
