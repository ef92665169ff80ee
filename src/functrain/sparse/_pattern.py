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
_LEAST_SHARE, _MOST_BY_ROUNDING = 0.02, 0.3  # rounding to int4 alone leaves up to a quarter of the weights at zero


@dataclass(frozen=True)
class Pattern:
    """Keep `keep` of each `of` inputs of a row; or, if `of` is 0, remove the share `remove`."""

    keep: int = 0
    of: int = 0
    remove: float = 0.0

    @classmethod
    def parse(cls, text: "str | float | Pattern") -> Self:
        """From `"2:4"`, or from a share such as `0.7`."""
        if isinstance(text, cls):
            return text
        if found := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", str(text)):
            if not 0 < int(found[1]) < int(found[2]):
                raise InputError(f"The pattern {text} is impossible: N:M keeps N of each M, so it needs 0 < N < M.")
            return cls(int(found[1]), int(found[2]))
        if not re.fullmatch(r"0?\.\d*[1-9]\d*", str(text).strip()):
            raise InputError(f"The pattern {text} is neither N:M, as in 2:4, nor a share to remove, as in 0.7.")
        return cls(remove=float(str(text)))

    def __str__(self) -> str:
        return f"{self.keep}:{self.of}" if self.of else f"{self.remove:.0%} unstructured"

    def choose(self, scores: Tensor, *, by_row: bool = False) -> Tensor:
        """Flags for the entries that stay. Of equal scores the earlier goes, and a score of -inf goes in any case.

        An unstructured share is taken of the whole matrix, or with `by_row` of each row.
        """
        if not self.of and not by_row:
            return ~smallest(scores, share_of(self.remove, scores.numel())) & (scores > -torch.inf)
        size = self.of or scores.shape[1]
        going = size - self.keep if self.of else share_of(self.remove, size)
        groups = torch.nn.functional.pad(scores, (0, -scores.shape[1] % size), value=-torch.inf).unflatten(
            1, (-1, size)
        )
        stays: Tensor = (groups > -torch.inf).scatter_(2, groups.argsort(stable=True)[..., :going], False)
        return stays.flatten(1)[:, : scores.shape[1]].contiguous()


def is_sparse(masks: Masks, matrix: str) -> bool:
    """Whether a mask holds any of the weights of `matrix` at zero."""
    live = parallel.whole(masks.get(f"{matrix}.weight"))
    return isinstance(live, Tensor) and (live.is_meta or not live.all())


def find_pattern(matrix: Tensor) -> Pattern | None:
    """The pattern of a matrix's zeros; None if they are few, come from rounding, or are whole rows and columns."""
    if matrix.is_meta or matrix.count_nonzero() > (1 - _LEAST_SHARE) * matrix.numel():
        return None
    live = matrix != 0
    live = live[live.any(1)]
    if not len(live) or (in_use := live[:, live.any(0)]).all():
        return None
    for size in range(2, min(_LONGEST_GROUP, live.shape[1]) + 1):
        counts = live[:, : live.shape[1] // size * size].unflatten(1, (-1, size)).sum(2, dtype=torch.uint8)
        most = int(counts.max())
        # Most groups must be full, or 1:4 would pass for 1:2.
        if 0 < most < size and (counts == most).sum() > 0.6 * len(counts) * counts.any(0).sum():
            return Pattern(most, size)
    share = 1 - int(in_use.count_nonzero()) / in_use.numel()
    meant = share >= _MOST_BY_ROUNDING or (share >= _LEAST_SHARE and not _is_on_a_grid(matrix))
    return Pattern(remove=share) if meant else None


def _is_on_a_grid(matrix: Tensor) -> bool:
    """Whether neighbours in a row share few magnitudes, as those of a dequantized matrix do."""
    sizes = matrix[:: max(1, len(matrix) // 64), :128].abs().sort().values
    return bool((sizes.diff() != 0).sum() < 0.7 * (sizes[:, 1:] != 0).sum())
