"""A decoder as JSON: its Hugging Face config, and its overlays. What that cannot say is refused."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from functrain import models, quant
from functrain.errors import InputError
from functrain.io._sharing import without_paths
from functrain.models import Decoder
from functrain.models._decoder.families import hf_config
from functrain.models._overlay import Overlay, Stack
from functrain.quant._format import with_overlays

_SETTINGS = [field.name for field in fields(Decoder)]


def checked_config(model: Decoder, source: Mapping[str, Any]) -> dict[str, Any]:
    """The config that loads as this model, with no local path in it. `source` is the one that it came from."""
    if own := model.overrides(*(name for name in vars(Decoder) if name[:2] != "__" and name not in _SETTINGS)):
        raise InputError(f"No file can hold the {own[0]} of {type(model).__name__}. Write the change as an overlay.")
    if model.linear is not models.linear and model.linear is not model.overlays:
        raise InputError(
            "No file can hold this model's own `linear`. Write it as an overlay, or put back the usual one."
        )
    loaded = models.decoder(config := hf_config(model, source)).config
    for name in (field.name for field in fields(loaded) if field.name not in ("init_std", "depth_scaled_init")):
        if (ours := getattr(model.config, name)) != getattr(loaded, name):
            raise InputError(
                f"A {loaded.family} config cannot say that {name} is {ours}, so it would load as another model."
            )
    return without_paths(config)


def require_declared_biases(model: Decoder, params: Mapping[str, Any]) -> None:
    biases = {f"{name}.bias" for name in model.in_blocks}
    if added := biases & params.keys() - model.axes.patterns.keys():
        raise InputError(f"The model computes with {min(added)}, and its config has no place for that bias.")


def overlays_to_json(model: Decoder) -> dict[str, Any]:
    """With the oldest format that holds them: 1 knows only the named formats."""
    if type(model.linear) is quant.Format:  # The name of a subclass would load as the plain format.
        return {"format": 1, "quantization": asdict(model.linear)}
    stacks = {name: stack for name in model.overlayable if (stack := model.overlays.of(name))}
    return {"format": 2, "overlays": stacks_to_json(stacks)} if stacks else {"format": 1}


def overlays_from_json(model: Decoder, saved: Mapping[str, Any]) -> Decoder:
    if saved.get("quantization"):
        return replace(model, linear=quant.Format(**saved["quantization"]))
    return with_overlays(model, stacks_from_json(saved.get("overlays", {})))


def stacks_to_json(stacks: Mapping[str, Stack]) -> dict[str, Any]:
    def described(overlay: Overlay) -> dict[str, Any]:
        found = {"type": type(overlay).__name__, "fields": json.loads(json.dumps(vars(overlay), default=repr))}
        if vars(_overlay(found)) != vars(overlay):
            raise InputError(f"JSON cannot hold the fields of {overlay}. Keep to numbers, strings and tuples of them.")
        return found

    return {name: [described(overlay) for overlay in stack] for name, stack in stacks.items()}


def stacks_from_json(saved: Any) -> dict[str, Stack]:
    try:
        return {name: tuple(map(_overlay, stack)) for name, stack in saved.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"The model's overlays are damaged, or their classes have changed: {error}.") from error


def _overlay(saved: Mapping[str, Any]) -> Overlay:
    """Of the newest class with that name. Nothing is imported."""

    def kinds(kind: type[Overlay]) -> Iterator[type[Overlay]]:
        return (found for own in kind.__subclasses__() for found in (own, *kinds(own)))

    if (kind := {kind.__name__: kind for kind in kinds(Overlay)}.get(saved["type"])) is None:
        raise InputError(f"The model has overlays of the class {saved['type']}. Load it where that class is defined.")
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in saved["fields"].items()})
