"""A wiring says which parts of a module are its blocks, matrices and head, and what its leaves are called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from functrain.models._protocol import Group


class Form(NamedTuple):
    """A submodule returns its hidden states in this form: alone, or first in a tuple or list."""

    sequence: type | None
    others: tuple[bool, ...]
    """This tells, for each further item, whether it is anything but None."""

    @classmethod
    def of(cls, output: Any) -> "Form":
        if type(output) not in (tuple, list):
            return cls(None, ())
        return cls(type(output), tuple(item is not None for item in output[1:]))

    def around(self, x: Tensor, others: Sequence[Any] | None = None) -> Any:
        if self.sequence is None:
            return x
        return self.sequence([x, *(others or [None] * len(self.others))])


def hidden_states(output: Any) -> Any:
    """Return the hidden states in what a submodule has returned, or the logits in what a whole module has."""
    output = getattr(output, "logits", output)
    return output[0] if type(output) in (tuple, list) else output


class Arguments(NamedTuple):
    """A block was called with these. The first of them is the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def x(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get(self._keyword)

    def with_x(self, x: Tensor | None) -> "Arguments":
        if self.args:
            return Arguments((x, *self.args[1:]), self.kwargs)
        return Arguments((), self.kwargs | {self._keyword: x})

    @property
    def _keyword(self) -> str:
        return "hidden_states" if "hidden_states" in self.kwargs else next(iter(self.kwargs), "")


class Part(NamedTuple):
    """A part is a submodule of a block, such as its attention, that returns the output of its last matrix as it is."""

    matrix: str
    form: Form


@dataclass(frozen=True)
class Wiring:
    """Keys are paths in the module, and values are the names that the params and the protocol use."""

    leaves: Mapping[str, str]
    """This has the leaf of each slot that the module uses. Tied slots have the same leaf."""
    blocks: Sequence[str] = ()
    """These are the blocks' paths. A module with no list of blocks is a single one, whose path is empty."""
    forms: Sequence[Form] = ()
    groups: Sequence[Sequence[Group]] = ()
    matrices: Mapping[str, str] = field(default_factory=dict)
    """These are the matrices of the `groups`. Routers and other small matrices that steer are not among them."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    routers: Mapping[str, str] = field(default_factory=dict)
    """These submodules give the logits of a MoE layer's experts."""
    experts_chosen: int = 0
    token_tables: Sequence[str] = ()
    """The tokens are looked up in these tables. The first is the embedding."""
    head: str | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None
    """The head's output is multiplied by the scale, and then softly capped. The scale is None if more happens to it."""
    outputs: int = 0
    """This is the size of the last dimension of the module's output, which for a language model is its vocabulary."""
    output_rows: tuple[int, ...] = ()
    """These were its other dimensions, on the example."""
    is_causal: bool = False

    @cached_property
    def slots_by_block(self) -> list[list[str]]:
        """This lists the slots of each block, and last the slots outside of the blocks."""
        places = {path: index for index, path in enumerate(self.blocks)}
        by_block: list[list[str]] = [[] for _ in range(len(self.blocks) + 1)]
        for slot in self.leaves:
            words = slot.split(".")
            owners = (".".join(words[:count]) for count in range(len(words)))
            by_block[next((places[owner] for owner in owners if owner in places), -1)].append(slot)
        return by_block

    @cached_property
    def group_by_matrix(self) -> dict[str, Group]:
        return {name: group for groups in self.groups for group in groups for name in group.matrices}

    @cached_property
    def tables(self) -> list[str]:
        """These are any further tables of tokens, such as Gemma 4's, and then the embedding and the head."""
        paths = [*self.token_tables[1:], *self.token_tables[:1], self.head] if self.head else []
        slots = [f"{path}.weight" for path in paths if f"{path}.weight" in self.leaves]
        return list(dict.fromkeys(self.leaves[slot].removesuffix(".weight") for slot in slots))

    @cached_property
    def may_have_overlays(self) -> set[str]:
        return {*self.matrices.values(), *self.tables}


def inside(path: str, parent: str) -> str | None:
    """Return `path` relative to the submodule `parent`, or None if it lies outside of that."""
    if not parent:
        return path
    return path[len(parent) + 1 :] if path.startswith(f"{parent}.") else None
