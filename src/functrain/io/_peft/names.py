"""One weight has several names in adapters, by the class that was adapted and by the version of transformers."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

_TRUNK = re.compile(r"((model|language_model)\.)*")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_GATE = (("gate_up_proj", 0),)
_UP = (("gate_up_proj", 1), ("up_proj", None))
_DOWN = (("down_proj", None),)
FUSED_INTO = {"gate_proj": _GATE, "w1": _GATE, "up_proj": _UP, "w3": _UP, "down_proj": _DOWN, "w2": _DOWN}
"""In transformers 4, each expert had these linear layers. Each is now one half, or all, of its rows in a 3-D tensor."""


class Place(NamedTuple):
    """This is a weight of the base model, or the part of it that one expert's linear layer has become."""

    weight: str
    expert: int | None = None
    half: int | None = None


def trunk_of(name: str) -> str:
    """Return the start of a name that depends on whether the model's class has a tower."""
    match = _TRUNK.match(name)
    return match[0] if match else ""


def without_trunk(name: str) -> str:
    return name.removeprefix(trunk_of(name))


def _common_spelling(name: str) -> str:
    name = without_trunk(name).replace("vision_tower.vision_model.", "vision_tower.")
    return re.sub(r"^embed_out\.", "lm_head.", name)


class Names:
    """This finds which of the `weights` an adapter means by a name. `conversions` returns transformers' rules."""

    def __init__(self, weights: Collection[str], conversions: Callable[[], Sequence[Any]]) -> None:
        self._weights = weights
        self._conversions = conversions
        self._by_spelling = {_common_spelling(name): name for name in reversed(list(weights))}
        self._parameters: dict[str, list[str]] = {}
        for name in weights:
            module, _, parameter = _common_spelling(name).rpartition(".")
            self._parameters.setdefault(module, []).append(parameter)

    def parameters_of(self, module: str) -> list[str]:
        """Return the names of a module's own tensors, in the order in which it holds them."""
        return self._parameters.get(_common_spelling(f"{module}.").removesuffix("."), [])

    def place(self, name: str) -> Place:
        """Return the place that `name` stands for. It is a `KeyError` if the base has none."""
        weight = self._weight(name)
        if weight:
            return Place(weight)
        one_expert = _ONE_EXPERT.fullmatch(name)
        if one_expert:
            experts, number, layer = one_expert.groups()
            for fused, half in FUSED_INTO.get(layer, ()):
                weight = self._weight(f"{experts}.{fused}")
                if weight:
                    return Place(weight, int(number), half)
        raise KeyError(f"the base has no {name}")

    def _weight(self, name: str) -> str | None:
        if name in self._weights:
            return name
        return self._by_spelling.get(_common_spelling(name)) or self._by_new_spelling.get(self._new_spelling(name))

    @cached_property
    def _by_new_spelling(self) -> dict[str, str]:
        """A tower's tensors have their names on disk, which may be old ones too."""
        return {self._new_spelling(name): name for name in self._weights} | self._by_spelling

    def _new_spelling(self, name: str) -> str:
        return _common_spelling(renamed(name, self._rules))

    @cached_property
    def _rules(self) -> Sequence[Any]:
        return self._conversions()


def renamed(name: str, conversions: Sequence[Any]) -> str:
    """Return what transformers' rules for old names make of `name`."""
    from transformers.core_model_loading import WeightRenaming

    for rule in conversions:
        if isinstance(rule, WeightRenaming):
            name, _ = rule.rename_source_key(name)
    return name
