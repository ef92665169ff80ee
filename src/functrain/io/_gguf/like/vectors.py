"""The origin of a vector, or of any other small tensor, is chosen among a few candidates.

Its numbers cannot be searched for one by one, since 16 bits make many of them equal. But it is always a whole leaf,
either in its own order or in that of a matrix beside it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functrain.io._gguf.layout import Conversion, Entry
from functrain.io._gguf.like.comparison import Comparison, UnclearOriginError, unexplained_constant
from functrain.io._gguf.like.leaves import Leaves
from functrain.io._gguf.like.order import CLEARLY_NEARER, SHORTEST_LINE

_NEAR = 0.3  # Numbers within this of the file's, on average, still tell an offset of 1 from none.
_PLUS_ONE = Conversion(shift=1.0)  # Some families' norms multiply by 1 plus their weight.
_DECAY_RATES = Conversion(factor=-1.0, exponential=True)  # A state space model holds their logarithms.


class _Candidate(NamedTuple):
    entry: Entry
    comparison: Comparison


class VectorSearch:
    """This finds the file's small tensors among the leaves of one block."""

    def __init__(self, leaves: Leaves, names: Sequence[str], to_write: Leaves, entries: Mapping[str, Entry]) -> None:
        """The file is compared with `leaves`, and will get the values `to_write`.

        `entries` has the block's tensors as far as they have been found.
        """
        self._leaves = leaves
        self._stacks = [(name,) for name in names] + _numbered_stacks(names)
        self._to_write = to_write
        self._entries = entries

    def filled_in(self, blank: Entry, tensor: Tensor, usual: Sequence[tuple[str, ...]]) -> Entry | None:
        """Return the entry that gives the tensor, or None. The `usual` leaves win where values do not decide."""
        bias = self._as_bias(blank)
        if bias:
            usual = [bias.leaves]
        entries = [bias] if bias else self._possible(blank, tensor)
        candidates = [_Candidate(entry, Comparison.of(tensor, entry.values(self._leaves))) for entry in entries]
        candidates = [candidate for candidate in candidates if not self._needs_search(candidate)]
        best = _recognized(candidates) or [each for each in candidates if self._is_near(each, tensor, usual)]
        if not best:
            return None

        taken = {entry.leaves for entry in self._entries.values()}
        best = _preferring(best, lambda entry: entry.leaves in usual)
        best = _preferring(best, self._has_expected_order)
        (chosen, comparison), *rivals = _preferring(best, lambda entry: entry.leaves not in taken)
        if tensor.numel() > 4 and comparison.differs_by_a_constant:
            raise unexplained_constant(chosen)
        for rival, _ in rivals:
            if not torch.equal(rival.values(self._to_write), chosen.values(self._to_write)):
                other = "the same in another order" if rival.leaves == chosen.leaves else rival.leaves[0]
                raise UnclearOriginError(f"fits {chosen.leaves[0]} no better than {other}")
        return chosen

    def _needs_search(self, candidate: _Candidate) -> bool:
        """Tell whether this is a matrix that is not exact. Its search has failed, so some rows may have moved."""
        entry, comparison = candidate
        shape = self._leaves.shapes[entry.leaves[0]]
        is_matrix = len(shape) == 2 and shape[0] > 1 and shape[1] >= SHORTEST_LINE and "norm" not in entry.name
        return is_matrix and entry.conversion == Conversion() and comparison.spread > 0 and not comparison.is_exact

    def _as_bias(self, blank: Entry) -> Entry | None:
        """Return the entry of a matrix's bias, which has to follow the matrix's rows."""
        matrix = self._entries.get(f"{blank.name.removesuffix('.bias')}.weight")
        if matrix is None or len(matrix.shape) < 2 or math.prod(matrix.shape[:-1]) != math.prod(blank.shape):
            return None
        biases = tuple(f"{module}.bias" for module in matrix.modules)
        shapes = self._leaves.shapes
        if any(shapes.get(bias) != shapes[leaf][:1] for bias, leaf in zip(biases, matrix.leaves, strict=True)):
            return None
        return blank._replace(leaves=biases, rows=matrix.rows, conversion=matrix.conversion)

    def _possible(self, blank: Entry, tensor: Tensor) -> Iterator[Entry]:
        conversions = [Conversion()]
        if "norm" in blank.name and blank.name.endswith(".weight"):
            conversions.append(_PLUS_ONE)
        elif (tensor < 0).all():
            conversions.append(_DECAY_RATES)
        for leaves in self._stacks:
            if blank.name.endswith(".weight") and leaves[0].endswith(".bias"):
                continue
            shapes = [self._leaves.shapes[leaf] or (1,) for leaf in leaves]
            if sum(map(math.prod, shapes)) != tensor.numel() or len(set(shapes)) > 1:
                continue
            orders = [_first_lines(matrix, len(leaves) * shapes[0][0]) for matrix in self._entries.values()]
            for rows in (None, *(order for order in orders if order is not None)):
                for conversion in conversions:
                    yield blank._replace(leaves=leaves, rows=rows, conversion=conversion)

    def _is_near(self, candidate: _Candidate, tensor: Tensor, usual: Sequence[tuple[str, ...]]) -> bool:
        """Tell whether a candidate may be the origin of a tensor whose values are not recognized.

        A fresh norm or bias has one value throughout, and training may swamp the differences within one that is nearly
        so. Such a tensor is known by its name, or because nothing else is left, and its values only have to be near.
        """
        entry, comparison = candidate
        if not comparison.distance <= _NEAR * max(tensor.numel() ** 0.5, comparison.size):
            return False
        if not comparison.spread:
            return True
        if entry.leaves not in usual or len(self._leaves.shapes[entry.leaves[0]]) > 1:
            return False
        in_any_order = entry.values(self._leaves).flatten().sort().values - tensor.flatten().sort().values
        return bool(in_any_order.norm() > 0.1 * comparison.distance)  # Or else the converter has reordered it.

    def _has_expected_order(self, entry: Entry) -> bool:
        """Tell whether a norm follows the matrix whose outputs it scales, or the residual stream, which never moves."""
        matrix = self._entries.get(re.sub(r"(?<=_[qkv])_norm\.\w+$", ".weight", entry.name))
        if matrix is None:
            return entry.rows is None and entry.shape == self._leaves.shapes["embed.weight"][1:]
        expected = _first_lines(matrix, math.prod(entry.shape))
        if expected is None or entry.rows is None:
            return expected is entry.rows
        return torch.equal(expected, entry.rows)


def _recognized(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Return the nearest candidate if it is recognized, with those that are not clearly further."""
    recognized = [candidate for candidate in candidates if candidate.comparison.is_recognized]
    least = min((comparison.distance for _, comparison in recognized), default=0.0)
    return [candidate for candidate in recognized if CLEARLY_NEARER * candidate.comparison.distance <= least]


def _preferring(candidates: list[_Candidate], is_preferred: Callable[[Entry], bool]) -> list[_Candidate]:
    return [candidate for candidate in candidates if is_preferred(candidate.entry)] or candidates


def _first_lines(matrix: Entry, count: int) -> Tensor | None:
    """Return the order of a matrix's first `count` rows or columns, such as a head's, if they move among themselves."""
    order = torch.tensor(matrix.columns) if matrix.columns else matrix.rows
    if order is None or len(order) % count:
        return None
    order = order[:count]
    unmoved = torch.arange(count)
    return order if torch.equal(order.sort().values, unmoved) and not torch.equal(order, unmoved) else None


def _numbered_stacks(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the leaves that differ only in their last number, such as a norm for each head, which a file stacks."""
    stacks = defaultdict(list)
    for name in names:
        stacks[re.sub(r"\.\d+\.(\D+)$", r".\1", name)].append(name)
    return [tuple(stack) for stack in stacks.values() if len(stack) > 1]
