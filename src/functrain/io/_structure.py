"""A pytree as JSON and named tensors, so that it loads with no template and no pickle."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import optree
from torch import Tensor

import functrain.probes  # noqa: F401  (defines the probes' state types, so that they are found below)
from functrain.errors import InputError
from functrain.masks import Units
from functrain.train import TrainState
from functrain.tree import Params, Tree


def describe(tree: Tree, tensors: Params, path: str = "") -> Any:
    """The structure of `tree`, with names in place of its leaves, which are added to `tensors`."""
    if tree is None:
        return None
    if optree.tree_is_leaf(tree):
        if not isinstance(tree, Tensor):
            raise InputError(f"Every leaf of a state must be a tensor, and {path} is {type(tree).__name__}.")
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensors[name] = tree
        return name
    if isinstance(tree, Mapping):
        kind, items = "dict", list(tree.items())
    elif optree.is_namedtuple(tree):
        kind, items = type(tree).__name__, list(tree._asdict().items())
    else:  # a node type of the user's own is stored as a dict of its children
        children, _, entries, _ = optree.tree_flatten_one_level(tree)
        kind = type(tree).__name__ if type(tree) in (list, tuple) else "dict"
        items = list(zip(entries, children, strict=True))
    prefix = f"{path}/" if path else ""
    return {"type": kind, "items": [[key, describe(child, tensors, f"{prefix}{key}")] for key, child in items]}


def leaf_names(structure: Any) -> list[str]:
    if structure is None or isinstance(structure, str):
        return [structure] if structure else []
    return [name for _, child in structure["items"] for name in leaf_names(child)]


def rebuild(structure: Any, tensors: Params) -> Tree:
    if structure is None or isinstance(structure, str):
        return structure and tensors[structure]
    items: dict[Any, Tree] = {
        tuple(key) if isinstance(key, list) else key: rebuild(child, tensors) for key, child in structure["items"]
    }
    match structure["type"]:
        case "dict":
            return items
        case "list":
            return list(items.values())
        case "tuple":
            return tuple(items.values())
        case name:
            return _named_tuple(name, tuple(items))(**items)


def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class with this name and these fields: one that is already defined if possible. Nothing is imported."""
    for known in (TrainState, Units, *reversed(tuple.__subclasses__())):
        if known.__name__ == name and getattr(known, "_fields", None) == fields:
            return known
    return namedtuple(name, fields)
