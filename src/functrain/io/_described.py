"""A model is described in JSON by its Hugging Face config and its overlays.

A model that these two cannot describe exactly is refused.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from functrain import models, quant
from functrain.errors import InputError
from functrain.io import _wrapped
from functrain.io._sharing import without_paths
from functrain.models import Bundle, Decoder, Model, ModuleLM
from functrain.models._decoder.families import hf_config, is_implemented
from functrain.models._overlay import Overlay, Stack
from functrain.models._protocol import SomeModel
from functrain.quant._format import with_overlays

_SETTINGS = [field.name for field in fields(Decoder)]
_MEMBERS = [name for name in {**vars(Decoder), **vars(Model)} if not name.startswith("__") and name not in _SETTINGS]
_ONLY_FOR_FRESH_WEIGHTS = ("init_std", "depth_scaled_init")


def described(bundle: Bundle) -> dict[str, Any]:
    """Return all of a bundle but its tensors and files. It raises if that would load as another model.

    A model of the user's own is code, so only its identity and its overlays are given.
    """
    model = bundle.model
    description = {"config": bundle.config, "stored_dtype": bundle.stored_dtype, "frozen": bundle.frozen}
    if isinstance(model, Decoder):
        return description | {"config": checked_config(model, bundle.config)} | overlays_to_json(model)
    if isinstance(model, Model):
        return description | {"identity": model.identity} | overlays_to_json(model)
    return description


def model_from_json(saved: Mapping[str, Any], given: Model | None) -> Model | ModuleLM | None:
    """Rebuild the model from `saved`, which is the result of `described`.

    A model of the user's own class cannot be rebuilt from JSON. It must be passed as `given`, or else the result is
    None.
    """
    config = saved["config"]
    if given is not None:
        if given.identity != saved.get("identity"):
            stored = saved.get("identity") or config.get("model_type")
            raise InputError(f"The checkpoint holds the model {stored}, and not {given.identity}.")
        return overlays_from_json(given, saved)
    if "identity" in saved:
        return None
    if is_implemented(config):
        return overlays_from_json(models.decoder(config), saved)
    return _wrapped.shapes(config).model


def require_exportable(model: Model | ModuleLM) -> None:
    """Raise for a model of the user's own, since no other program has its code."""
    if not isinstance(model, Decoder | ModuleLM):
        raise InputError(
            f"No Hugging Face folder or GGUF file can hold a {type(model).__name__}: only functrain's decoder and "
            "transformers' models can be exported. Keep its state with `save_checkpoint`."
        )


def checked_config(model: Decoder, source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the Hugging Face config that loads as this model, with no local path in it.

    `source` is the config that the model was loaded from.
    """
    if replaced := model.overrides(*_MEMBERS):
        raise InputError(
            f"No file can hold the {replaced[0]} of {type(model).__name__}. Write the change as an overlay."
        )
    if model.linear is not models.linear and model.linear is not model.overlays:
        raise InputError(
            "No file can hold this model's own `linear`. Write it as an overlay, or put back the usual one."
        )
    config = hf_config(model, source)
    loaded = models.decoder(config).config
    for field in fields(loaded):
        value = getattr(model.config, field.name)
        if field.name not in _ONLY_FOR_FRESH_WEIGHTS and value != getattr(loaded, field.name):
            raise InputError(
                f"A {loaded.family} config cannot say that {field.name} is {value}, so it would load as another model."
            )
    return without_paths(config)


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
    return with_overlays(model, stacks_from_json(saved.get("overlays", {})))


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
