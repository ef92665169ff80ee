"""A pytree is stored as JSON and named tensors, so that it loads with no template and no pickle."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import optree
from torch import Tensor

import functrain.probes  # noqa: F401  (It defines the probes' state types, which `_named_tuple` looks for.)
from functrain.errors import InputError
from functrain.masks import Units
from functrain.train import TrainState
from functrain.tree import Params, Tree


def describe(tree: Tree, tensors: Params, path: str = "") -> Any:
    """Return the structure of `tree` with names in place of its leaves, and add the leaves to `tensors`."""
    if tree is None:
        return None
    if optree.tree_is_leaf(tree):
        if not isinstance(tree, Tensor):
            raise InputError(f"Every leaf of a state must be a tensor, and {path} is {type(tree).__name__}.")
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensors[name] = tree
        return name
    if isinstance(tree, Mapping):
        kind = "dict"
        items = list(tree.items())
    elif optree.is_namedtuple(tree):
        kind = type(tree).__name__
        items = list(tree._asdict().items())
    else:  # A node type that a user has registered is stored as a dict of its children.
        children, _, entries, _ = optree.tree_flatten_one_level(tree)
        kind = type(tree).__name__ if type(tree) in (list, tuple) else "dict"
        items = list(zip(entries, children, strict=True))
    prefix = f"{path}/" if path else ""
    return {"type": kind, "items": [[key, describe(child, tensors, f"{prefix}{key}")] for key, child in items]}


def leaf_names(structure: Any) -> list[str]:
    if not structure:
        return []
    if isinstance(structure, str):
        return [structure]
    return [name for _, child in structure["items"] for name in leaf_names(child)]


def rebuild(structure: Any, tensors: Params) -> Tree:
    if not structure:
        return structure
    if isinstance(structure, str):
        return tensors[structure]
    items: dict[Any, Tree] = {}
    for key, child in structure["items"]:
        items[tuple(key) if isinstance(key, list) else key] = rebuild(child, tensors)  # JSON has no tuples.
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
    """Return a class with this name and these fields, if possible one that is defined already. Nothing is imported."""
    for known in (TrainState, Units, *reversed(tuple.__subclasses__())):
        if known.__name__ == name and getattr(known, "_fields", None) == fields:
            return known
    return namedtuple(name, fields)
