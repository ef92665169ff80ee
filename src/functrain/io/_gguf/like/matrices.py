"""The origin of a matrix is searched for line by line."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from functrain.io._gguf.layout import Conversion, Entry
from functrain.io._gguf.like.comparison import Comparison, UnclearOriginError, unexplained_constant
from functrain.io._gguf.like.leaves import Leaves
from functrain.io._gguf.like.order import SHORTEST_LINE, likely_leaves, order_by_slice, order_of, sketch


class MatrixSearch:
    """This finds the file's matrices among the leaves of one block, whose sketches it keeps."""

    def __init__(self, leaves: Leaves, names: Sequence[str], factors: Sequence[float], *, any_twin: bool) -> None:
        """`factors` are those that the converter may have applied, and `any_twin` is as in `order_of`."""
        self._leaves = leaves
        matrices = [name for name in names if len(leaves.shapes[name]) == 2]
        self._tables = [name for name in matrices if name in leaves.model.token_leaves]
        self._matrices = [name for name in matrices if name not in self._tables]
        self._factors = factors
        self._any_twin = any_twin
        self._sketch: Callable[[str], Tensor] = cache(lambda name: sketch(leaves[name]))

    def filled_in(self, blank: Entry, tensor: Tensor, usual: Sequence[tuple[str, ...]]) -> Entry | None:
        """Return the entry that gives the tensor, or None if no matrix does. The `usual` leaves are tried first."""
        for entry in self._candidates(blank, tensor, usual):
            values = entry.values(self._leaves)
            comparison = Comparison.of(tensor, values)
            if comparison.is_exact:
                return entry
            if self._factors and _correlate(tensor, values):
                return self._with_factors(entry, tensor, values)
            if comparison.differs_by_a_constant and _correlate(tensor, values):
                raise unexplained_constant(entry)
            if comparison.is_recognized:
                return self._with_columns(entry, tensor, values)
        return None

    def _with_columns(self, entry: Entry, tensor: Tensor, values: Tensor) -> Entry:
        """Return the entry with the tensor's order of columns. If few of them have moved, that looks like training."""
        rows = tensor.flatten(0, -2)
        if entry.columns or entry.transposed or len(rows) < 4 * SHORTEST_LINE:
            return entry
        columns = order_of(sketch(rows.T), sketch(values.flatten(0, -2).T), any_twin=self._any_twin)
        if columns is None or _unless_plain(columns, len(columns)) is None:
            return entry
        return entry._replace(columns=tuple(columns.tolist()))

    def _candidates(self, blank: Entry, tensor: Tensor, usual: Sequence[tuple[str, ...]]) -> Iterator[Entry]:
        if tensor.ndim < 2:
            return
        yield from self._as_table(blank, usual)
        yield from self._by_rows(blank, tensor, usual)
        yield from self._by_columns(blank, tensor)
        yield from self._by_rows(blank._replace(transposed=True), tensor.mT, usual)

    def _as_table(self, blank: Entry, usual: Sequence[tuple[str, ...]]) -> Iterator[Entry]:
        """Yield each table with a row for each token. That needs no search, though either may have spare rows."""
        for name in sorted(self._tables, key=lambda name: (name,) not in usual):
            height, width = self._leaves.shapes[name]
            if blank.shape[1:] == (width,):
                rows = torch.arange(blank.shape[0])
                rows[height:] = -1
                yield blank._replace(leaves=(name,), rows=_unless_plain(rows, height))

    def _by_rows(self, blank: Entry, tensor: Tensor, usual: Sequence[tuple[str, ...]]) -> Iterator[Entry]:
        as_wide = [name for name in self._matrices if self._leaves.shapes[name][1] == tensor.shape[-1]]
        if tensor.shape[-1] < SHORTEST_LINE or not as_wide:
            return
        lines = sketch(tensor.flatten(0, -2))
        slices = math.prod(tensor.shape[:-2])
        for leaves in self._stacks_to_search(lines, as_wide, usual):
            pool = torch.cat([self._sketch(name) for name in leaves])
            rows = None
            if slices > 1 and len(pool) % slices == 0:
                rows = order_by_slice(lines, pool, slices, any_twin=self._any_twin)
            if rows is None:
                rows = order_of(lines, pool, any_twin=self._any_twin)
            if rows is not None:
                yield blank._replace(leaves=leaves, rows=_unless_plain(rows, len(pool)))

    def _stacks_to_search(
        self, lines: Tensor, names: Sequence[str], usual: Sequence[tuple[str, ...]]
    ) -> Iterator[tuple[str, ...]]:
        for leaves in usual:
            if set(leaves) <= set(names):
                likely = likely_leaves(lines, {name: self._sketch(name) for name in leaves})
                if likely:
                    yield likely
        likely = likely_leaves(lines, {name: self._sketch(name) for name in names})
        if likely:
            yield likely

    def _by_columns(self, blank: Entry, tensor: Tensor) -> Iterator[Entry]:
        as_large = [name for name in self._matrices if self._leaves.shapes[name] == blank.shape]
        if len(tensor) < SHORTEST_LINE or not as_large:
            return
        lines = sketch(tensor.T)
        pools = {name: sketch(self._leaves[name].T) for name in as_large}
        for name in likely_leaves(lines, pools):
            columns = order_of(lines, pools[name], any_twin=self._any_twin)
            if columns is not None and _unless_plain(columns, len(columns)) is not None:
                yield blank._replace(leaves=(name,), columns=tuple(columns.tolist()))

    def _with_factors(self, entry: Entry, tensor: Tensor, values: Tensor) -> Entry:
        """Return the entry with the factor that fits each row. Factors may be close, so the fit must be exact."""
        factors = torch.tensor([1.0, *self._factors], dtype=torch.float64)
        ratios = (torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32) / values.norm(dim=-1)).flatten()
        is_told = ratios.isfinite() & (ratios > 0)
        nearest = factors[(ratios[is_told, None] / factors).log().abs().argmin(1)]
        by_row = nearest[(is_told.cumsum(0) - 1).clamp(min=0)].tolist()  # A row of zeros follows the row before it.
        entry = entry._replace(conversion=Conversion(by_row[0] if len(set(by_row)) == 1 else tuple(by_row)))
        if entry.transposed or not Comparison.of(tensor, entry.values(self._leaves)).is_exact:
            raise UnclearOriginError(
                f"is like {entry.leaves[0]}, but only the weights that it was made from can tell which of the "
                "config's multipliers it holds"
            )
        return entry


def _unless_plain(order: Tensor, count: int) -> Tensor | None:
    return None if torch.equal(order, torch.arange(count)) else order


def _correlate(tensor: Tensor, values: Tensor) -> bool:
    """Tell whether the rows point the same way on average, whatever their lengths. Rows of zeros do not count."""
    cosines = (sketch(tensor.flatten(0, -2)) * sketch(values.flatten(0, -2))).sum(1)
    return bool(cosines[cosines != 0].mean() > 0.5)
