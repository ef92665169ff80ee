"""These functions fingerprint a run's model, and check that a file can hold it."""

import hashlib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from functrain import parallel, tree
from functrain.io import check_save
from functrain.io._architecture import fields_to_json, name_of_model
from functrain.io._described import described
from functrain.io._gguf.shape import shaped
from functrain.io._gguf.write import header_bytes
from functrain.io._stock_names import under_stock_names
from functrain.models import Bundle, Decoder, Model, ModuleLM
from functrain.models._decoder.activations import activation_identity
from functrain.run._config import CONFIG, RunConfig, holds_run, read_config
from functrain.run._export import is_gguf
from functrain.tree import Params, Tree

_STARTING_MODEL = "starting model"
_CONFIG = "model's config"


def identified(params: Tree | None, bundle: Bundle | None, role: str = _STARTING_MODEL) -> dict[str, Any]:
    """Return the fingerprints of the starting weights and of the model's config, as far as they are given.

    Fresh weights differ in their last bits between processors, so the fingerprints use only the weights' signs and
    norms.
    """
    fingerprints: dict[str, Any] = {}
    if params is not None:
        fingerprints |= {role: tree.fingerprint(params), f"norm of the {role}": _size(params)}
    if bundle is not None:
        fingerprints["model's class"] = name_of_model(bundle.model)
    # A later stage, which gives no params, may have cut a wrapped model. Its config then has other sizes.
    if bundle is not None and (params is not None or not _is_stock_module(bundle.model)):
        fingerprints[_CONFIG] = _hashed(_settings(bundle))
    return fingerprints


def allowing_stock_names(config: RunConfig, out: Path, params: Params, bundle: Bundle) -> RunConfig:
    """Return the config under which a run resumes that fingerprinted these very weights under transformers' names.

    Earlier releases did so for a wrapped model. Resuming then replaces those fingerprints with today's.
    """
    stored = parallel.once(_stored_fingerprints)(out)
    changed = [name for name in (_STARTING_MODEL, _CONFIG) if _differs(stored, config, name)]
    stock_params = under_stock_names(bundle, params) if changed else None
    if stock_params is None:
        return config
    earlier = {_STARTING_MODEL: tree.fingerprint(stock_params), _CONFIG: _hashed(_config_settings(bundle))}
    if any(stored[name] != earlier[name] for name in changed):
        return config
    return replace(config, adjustable=(*config.adjustable, *changed))


def _differs(stored: dict[str, Any], config: RunConfig, name: str) -> bool:
    return name in stored and config.fingerprints.get(name, stored[name]) != stored[name]


def _stored_fingerprints(out: Path) -> dict[str, Any]:
    return dict(read_config(out / CONFIG)["fingerprints"]) if holds_run(out) else {}


def _hashed(settings: dict[str, Any]) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def _size(params: Tree) -> float:
    """Return the sum of the leaves' norms, as the first rank finds it."""
    norms = [float(tree.norm(parallel.whole(leaf))) for leaf in tree.leaves(params) if leaf.is_floating_point()]
    return parallel.from_each(float(sum(norms)))[0]


def _settings(bundle: Bundle) -> dict[str, Any]:
    """Return all that the model computes with beside its weights, except the sizes that a stage may change."""
    model = bundle.model
    if isinstance(model, Decoder):
        config = replace(model.config, layers=1)
        # Defaults are left out, so that a new field changes no older run.
        defaults = {field.name: field.default for field in fields(config)}
        settings = {name: value for name, value in vars(config).items() if value != defaults[name]}
        settings["activation"] = activation_identity(config.activation)
        if model.replaced_members:
            settings |= {"class": type(model).__name__, "fields": fields_to_json(model.new_fields)}
        return {name: value for name, value in settings.items() if name not in ("vocab", "init_std")}
    return _config_settings(bundle) if _is_stock_module(model) else {"identity": model.identity}


def _is_stock_module(model: Model) -> bool:
    return isinstance(model, ModuleLM) and model.is_stock


def _config_settings(bundle: Bundle) -> dict[str, Any]:
    return {name: value for name, value in sorted(bundle.config.items()) if name[0] != "_" and "version" not in name}


def require_storable(bundle: Bundle, allow_dequantized: bool) -> None:
    """Raise before the work if no file could hold the result."""
    described(bundle)
    check_save(bundle, allow_dequantized=allow_dequantized)
    if is_gguf(bundle):
        header_bytes(shaped(bundle))
