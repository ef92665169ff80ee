"""These functions fingerprint a run's model, and check that a file can hold it."""

import hashlib
from dataclasses import fields, replace
from typing import Any

from functrain import parallel, tree
from functrain.io import check_save
from functrain.io._architecture import fields_to_json
from functrain.io._described import described
from functrain.io._gguf.shape import shaped
from functrain.io._gguf.write import header_bytes
from functrain.models import Bundle, Decoder, Model
from functrain.models._decoder.activations import activation_identity
from functrain.run._export import is_gguf
from functrain.tree import Tree


def identified(params: Tree | None, bundle: Bundle | None, role: str = "starting model") -> dict[str, Any]:
    """Return the fingerprints of the starting weights and of the model's config, as far as they are given.

    Fresh weights differ in their last bits between processors, so the fingerprints use only the weights' signs and
    norms.
    """
    fingerprints: dict[str, Any] = {}
    if params is not None:
        fingerprints |= {role: tree.fingerprint(params), f"norm of the {role}": _size(params)}
    if bundle is not None:
        fingerprints["model's config"] = hashlib.sha256(repr(_settings(bundle)).encode()).hexdigest()[:16]
    return fingerprints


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
    if isinstance(model, Model):
        return {"identity": model.identity}
    return {name: value for name, value in sorted(bundle.config.items()) if name[0] != "_" and "version" not in name}


def require_storable(bundle: Bundle, allow_dequantized: bool) -> None:
    """Raise before the work if no file could hold the result."""
    described(bundle)
    check_save(bundle, allow_dequantized=allow_dequantized)
    if is_gguf(bundle):
        header_bytes(shaped(bundle))
