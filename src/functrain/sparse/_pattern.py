"""N:M and unstructured patterns along a matrix's input axis: choosing one, and recognizing one."""

import re
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.masks import Masks
from functrain.sparse._select import share_of, smallest

_LONGEST_GROUP = 16
_LEAST_SPARSITY = 0.02
_MOST_SPARSITY_BY_ROUNDING = 0.3  # rounding to int4 alone leaves up to a quarter of the weights at zero


@dataclass(frozen=True)
class Pattern:
    """A pattern keeps `keep` of each `of` inputs of a row. If `of` is 0, it removes the share `remove` anywhere."""

    keep: int = 0
    of: int = 0
    remove: float = 0.0

    @classmethod
    def parse(cls, text: "str | float | Pattern") -> Self:
        """Read a pattern from `"2:4"`, or from a share such as `0.7`."""
        if isinstance(text, cls):
            return text
        if match := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", str(text)):
            keep, of = map(int, match.groups())
            if not 0 < keep < of:
                raise InputError(f"The pattern {text} is impossible: N:M keeps N of each M, so it needs 0 < N < M.")
            return cls(keep, of)
        if not re.fullmatch(r"0?\.\d*[1-9]\d*", str(text).strip()):
            raise InputError(f"The pattern {text} is neither N:M, as in 2:4, nor a share to remove, as in 0.7.")
        return cls(remove=float(str(text)))

    def __str__(self) -> str:
        return f"{self.keep}:{self.of}" if self.of else f"{self.remove:.0%} unstructured"

    def choose(self, scores: Tensor, *, by_row: bool = False) -> Tensor:
        """Flag the entries to keep. Of equal scores the earlier is removed, and a score of -inf is always removed.

        An unstructured share is taken of the whole matrix, or with `by_row` of each row.
        """
        if not self.of and not by_row:
            return ~smallest(scores, share_of(self.remove, scores.numel())) & (scores > -torch.inf)
        width = scores.shape[1]
        group_size = self.of or width
        removed_in_group = group_size - self.keep if self.of else share_of(self.remove, group_size)
        # A short last group is filled up with scores that go first.
        padded = torch.nn.functional.pad(scores, (0, -width % group_size), value=-torch.inf)
        groups = padded.unflatten(1, (-1, group_size))
        lowest = groups.argsort(stable=True)[..., :removed_in_group]
        stays: Tensor = (groups > -torch.inf).scatter_(2, lowest, False)
        return stays.flatten(1)[:, :width].contiguous()


def is_sparse(masks: Masks, matrix: str) -> bool:
    """Tell whether a mask holds any of the weights of `matrix` at zero."""
    live = parallel.whole(masks.get(f"{matrix}.weight"))
    return isinstance(live, Tensor) and (live.is_meta or not live.all())


def find_pattern(matrix: Tensor) -> Pattern | None:
    """Return the pattern of a matrix's zeros.

    It is None if the zeros are few, come from rounding, or are whole rows and columns.
    """
    if matrix.is_meta or matrix.count_nonzero() > (1 - _LEAST_SPARSITY) * matrix.numel():
        return None
    live = matrix != 0
    live_rows = live[live.any(1)]
    in_use = live_rows[:, live_rows.any(0)]
    if in_use.all():
        return None
    if pattern := _find_n_of_m(live_rows):
        return pattern
    sparsity = 1 - int(in_use.count_nonzero()) / in_use.numel()
    if sparsity >= _MOST_SPARSITY_BY_ROUNDING or (sparsity >= _LEAST_SPARSITY and not _is_on_a_grid(matrix)):
        return Pattern(remove=sparsity)
    return None


def _find_n_of_m(live: Tensor) -> Pattern | None:
    """Return the N:M pattern with the shortest groups that these flags follow, if there is one."""
    rows, width = live.shape
    for group_size in range(2, min(_LONGEST_GROUP, width) + 1):
        whole_groups = live[:, : width - width % group_size].unflatten(1, (-1, group_size))
        counts = whole_groups.sum(2, dtype=torch.uint8)
        most = int(counts.max())
        if not 0 < most < group_size:
            continue
        # Most groups must have exactly `most` live weights. Otherwise a 1:4 pattern would be mistaken for 1:2.
        groups_in_use = rows * counts.any(0).sum()
        if (counts == most).sum() > 0.6 * groups_in_use:
            return Pattern(most, group_size)
    return None


def _is_on_a_grid(matrix: Tensor) -> bool:
    """Tell whether nearby weights in a row take only a few distinct magnitudes, as in a dequantized matrix."""
    sample = matrix[:: max(1, len(matrix) // 64), :128]
    magnitudes = sample.abs().sort().values
    distinct = (magnitudes.diff() != 0).sum()
    nonzero = (magnitudes[:, 1:] != 0).sum()
    return bool(distinct < 0.7 * nonzero)
