"""A user's own architecture is described in JSON by the name of its class and the values of its fields.

JSON holds no code. So to load such a model the user hands back its class, or the model itself if a field holds code.
"""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from functrain import axes
from functrain.errors import InputError
from functrain.models import Config, Decoder, Model, ModuleLM, Rotary
from functrain.models._decoder.activations import activation_identity
from functrain.models._decoder.config import Layer, LongRope, Mixture, Yarn
from functrain.models._decoder.families._settings import require_layers_within_limit
from functrain.tree import Params

Architecture: TypeAlias = Model | type[Model]
"""The user hands back a model, or its class."""

_RECORDS: dict[str, Any] = {record.__name__: record for record in (Config, Rotary, Yarn, LongRope, Mixture, Layer)}
_CHANGED_BY_A_RUN = ("layers", "vocab")


def architecture_to_json(model: Model) -> dict[str, Any]:
    """Describe what the model computes. Its overlays are left out, and so is how it runs, such as its `dtype`."""
    if isinstance(model, Decoder):
        settings = {"config": model.config, **model.new_fields}
        return {"class": type(model).__name__, "fields": fields_to_json(settings)}
    if isinstance(model, ModuleLM):
        return {"class": ModuleLM.__name__, "fields": {"module": {"code": model.name}}, "identity": model.identity}
    names: list[str] = [field.name for field in fields(model) if field.init] if is_dataclass(model) else []
    settings = {name: getattr(model, name) for name in names if name != "linear"}
    return {"class": type(model).__name__, "fields": fields_to_json(settings), "identity": model.identity}


def name_of_model(model: object) -> str:
    return model.name if isinstance(model, ModuleLM) else type(model).__name__


def name_of_architecture(saved: Mapping[str, Any]) -> str:
    return str(saved.get("identity", saved["class"]))


def needs_code(saved: Mapping[str, Any]) -> bool:
    """Tell whether the user must hand something back. Only a plain decoder whose config has no function is complete."""
    return saved["class"] != Decoder.__name__ or bool(_code_in(saved))


def architecture_from_json(saved: Mapping[str, Any], given: Architecture, place: object) -> Model:
    """Return the model that `saved` describes, from the class or model that is `given`. Messages name the `place`."""
    given_class = given if isinstance(given, type) else type(given)
    if not issubclass(given_class, Model):
        raise InputError(
            f"{given_class.__name__} is no `models.Model`. Hand back your model or its class. For an `nn.Module`, that "
            "is `models.wrap(module).model`."
        )
    if given_class.__name__ != saved["class"]:
        raise InputError(f"{place} holds the model {name_of_architecture(saved)}, and not {given_class.__name__}.")

    model = _built(given, saved, place) if isinstance(given, type) else given
    if isinstance(model, Decoder):
        return _checked_decoder(model, saved, place)
    if model.identity != saved["identity"]:
        raise InputError(f"{place} holds the model {saved['identity']}, and not {model.identity}.")
    return model


def require_declared_leaves(model: Model, params: Params, place: object) -> None:
    """Raise if the stored leaves do not fit the model, as happens when its class has been edited since."""
    declared = {f"{name}.weight" for name in model.in_blocks}
    if isinstance(model, ModuleLM):
        declared |= model.slots.keys()
    if isinstance(model, Decoder):
        declared |= set(model.plain_leaves(params))
    if missing := declared - params.keys():
        raise InputError(
            f"{place} lacks {min(missing)}, which this {name_of_model(model)} needs. Has its class changed?"
        )
    if isinstance(model, Decoder):
        axes.require_fitting(model.axes, params)


def _built(model_class: type[Model], saved: Mapping[str, Any], place: object) -> Model:
    if code := _code_in(saved):
        raise InputError(f"No file can hold the {code[0]} of the model in {place}. Hand back the model, not its class.")
    try:
        return model_class(**_fields_from_json(saved["fields"]))
    except TypeError as error:
        raise InputError(f"The fields in {place} do not fit the class {model_class.__name__}: {error}.") from error


def _checked_decoder(model: Decoder, saved: Mapping[str, Any], place: object) -> Decoder:
    """Return the decoder with the stored depth and vocabulary, and raise if it differs in anything else."""
    stored_config = saved["fields"]["config"]["fields"]
    model = replace(model, config=replace(model.config, **{name: stored_config[name] for name in _CHANGED_BY_A_RUN}))
    require_layers_within_limit(model.config.layers)
    given = architecture_to_json(model)["fields"]
    given |= given.pop("config")["fields"]
    stored = {name: value for name, value in saved["fields"].items() if name != "config"} | stored_config
    for name, value in stored.items():
        if given.get(name) != value:
            raise InputError(
                f"{place} holds a {saved['class']} whose {name} is {_shown(value)}, and not {_shown(given.get(name))}."
            )
    return model


def fields_to_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _to_json(name, value) for name, value in values.items()}


def _to_json(name: str, value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if type(value) is tuple:
        return [_to_json(name, item) for item in value]
    if type(value) in _RECORDS.values():
        values = vars(value) if is_dataclass(value) else value._asdict()
        return {"record": type(value).__name__, "fields": fields_to_json(values)}
    if name == "activation" and callable(value):
        return {"code": activation_identity(value)}
    return {"code": getattr(value, "__name__", type(value).__name__)}


def _fields_from_json(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _from_json(value) for name, value in saved.items()}


def _from_json(saved: Any) -> Any:
    if isinstance(saved, list):
        return tuple(_from_json(item) for item in saved)
    if isinstance(saved, dict):
        return _RECORDS[saved["record"]](**_fields_from_json(saved["fields"]))
    return saved


def _code_in(saved: Any, name: str = "") -> list[str]:
    """Return the names of the fields whose values JSON could not hold."""
    if isinstance(saved, list):
        return [field for item in saved for field in _code_in(item, name)]
    if not isinstance(saved, dict):
        return []
    if "code" in saved:
        return [name]
    return [field for inner_name, value in saved["fields"].items() for field in _code_in(value, inner_name)]


def _shown(saved: Any) -> Any:
    return saved.get("code", saved.get("fields")) if isinstance(saved, dict) else saved
