"""Earlier releases kept a wrapped model's state under transformers' names, and in its layout.

Such a state is converted as it is read. Its buffers either become frozen leaves, or are now a part of the model.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from functrain.errors import InputError
from functrain.io._described import FORMAT
from functrain.io._structure import leaf_names
from functrain.models import Bundle, Decoder, Model, ModuleLM
from functrain.models._decoder.families import is_implemented
from functrain.models._decoder.weights import leaves_from_hf, stored_tensors, to_stock_weights
from functrain.train import TrainState
from functrain.tree import Params, Tree

# Of the decoder's families, only this one was wrapped in those releases.
_ONCE_WRAPPED = "granitemoehybrid"


def has_stock_names(manifest: Mapping[str, Any]) -> bool:
    """Tell whether a checkpoint is of that kind."""
    if manifest["format"] >= FORMAT or not manifest["model"]:
        return False
    config = manifest["model"]["config"]
    if config.get("model_type") == _ONCE_WRAPPED:
        return "params/embed.weight" not in leaf_names(manifest["state"])
    return not is_implemented(config)


def under_stock_names(bundle: Bundle, params: Params) -> Params | None:
    """Return the params as those releases had them, or None if they had the same names for this model."""
    model = bundle.model
    if isinstance(model, Decoder) and model.config.family == _ONCE_WRAPPED:
        return to_stock_weights(model, params)
    if not (isinstance(model, ModuleLM) and model.is_stock):
        return None
    skeleton = model.skeleton
    tensors = model.state_dict(params) | bundle.carried
    return {key: tensor for key, tensor in tensors.items() if key in skeleton.types and key not in skeleton.buffers}


def leaves_by_key(model: Model) -> dict[str, tuple[str, ...]]:
    """Return the names of the leaves that each of transformers' tensors holds."""
    if isinstance(model, ModuleLM):
        return {slot.key: (name,) for name, slot in model.slots.items()}
    assert isinstance(model, Decoder)
    return {stored.name: stored.parts for stored in stored_tensors(model)}


def converted(model: Model, state: TrainState) -> TrainState:
    """Return the state under today's names."""
    shapes = {key: leaf.shape for key, leaf in state.params.items()}
    leaves_of = leaves_by_key(model)

    def convert(node: Tree) -> Tree:
        if isinstance(node, tuple):
            children = [convert(child) for child in node]
            return type(node)(*children) if hasattr(node, "_fields") else tuple(children)
        if not isinstance(node, dict):
            return node
        if not node or not node.keys() <= shapes.keys():
            return {key: convert(child) for key, child in node.items()}
        if all(isinstance(leaf, Tensor) and leaf.shape == shapes[key] for key, leaf in node.items()):
            return _as_leaves(model, node)
        # An optimizer's statistics of rows or columns, for example, can only be renamed.
        if rearranged := node.keys() & _rearranged_keys(model):
            raise InputError(
                f"An earlier release kept this optimizer's state for {min(rearranged)} in another layout. Finish the "
                "run with that release, or `functrain export` its weights and start a new run from them."
            )
        return {leaves_of[key][0]: child for key, child in node.items() if key in leaves_of}

    params = _as_leaves(model, state.params | state.buffers)
    return state._replace(params=params, buffers={}, opt=convert(state.opt), probes=convert(state.probes))


def _as_leaves(model: Model, tensors: Params) -> Params:
    if isinstance(model, ModuleLM):
        return {name: leaf.contiguous() for name, leaf in model.leaves_from(tensors).items()}
    assert isinstance(model, Decoder)
    present = [stored for stored in stored_tensors(model) if stored.name in tensors]
    return dict(leaves_from_hf(model, tensors, False, only=present))


def _rearranged_keys(model: Model) -> set[str]:
    if isinstance(model, ModuleLM):
        return {slot.key for slot in model.slots.values() if slot.transposed or slot.by_expert}
    return {key for key, leaves in leaves_by_key(model).items() if len(leaves) > 1}
