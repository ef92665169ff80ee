"""The widths, tokens and learning rates of multi-shot pruning (Shen et al., 2024), from shapes alone."""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from functrain.axes import Axes, kind_of, sizes
from functrain.errors import InputError
from functrain.sparse._select import as_fraction
from functrain.tree import Params

WIDTH_MULTIPLE = 32  # GGUF's smallest group of weights


class Widths(NamedTuple):
    """These are the inner widths of a block. Those that are not known, as a wrapped module's heads, are 0."""

    kv_heads: int
    group: int
    """Each KV head serves so many query heads."""
    mlp: int

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @classmethod
    def of(cls, axes: Axes, params: Params) -> "Widths":
        """Return the largest of each width over a model's layers. In a model with experts, `mlp` is the experts'."""
        size_of = sizes(axes, params)
        by_kind = [[size for axis, size in size_of.items() if kind_of(axis) == kind] for kind in cls._fields]
        widest = cls(*(max(of_kind, default=0) for of_kind in by_kind))
        expert_widths = [size_of[axis.replace("experts", "mlp")] for axis in size_of if kind_of(axis) == "experts"]
        return widest._replace(mlp=max(expert_widths, default=widest.mlp))

    def at_most(self, other: "Widths") -> "Widths":
        """Return the smaller of each width."""
        return Widths(min(self.kv_heads, other.kv_heads), min(self.group, other.group), min(self.mlp, other.mlp))


class Shot(NamedTuple):
    """A shot is one cut, and the training after it."""

    widths: Widths
    tokens: int
    """The model trains on so many tokens after the cut."""
    lr_factor: float


def narrower_widths(width: int, shares: Iterable[Fraction] = ()) -> list[int]:
    """Return the width itself, and then the multiples of 32 below it.

    If some MLPs get a simple one of the `shares` of that width, such as half, theirs are multiples of 32 too.
    """
    parts = math.lcm(*(share.denominator for share in shares))
    step = WIDTH_MULTIPLE * (parts if parts <= 4 else 1)
    return [width, *reversed(range(step, width, step))]


def target_widths(
    now: Widths,
    head_dim: int,
    *,
    sparsity: float | None = None,
    attention: int | None = None,
    kv_heads: int | None = None,
    mlp: int | None = None,
) -> Widths:
    """Return the widths at which pruning ends, for a model whose widths are `now`.

    `attention` is the number of heads times `head_dim`. It and `mlp` each override `sparsity`, and a width for which
    neither is given stays as it is.

    Heads are removed as whole KV groups, or in equal numbers from each group. If several layouts of heads give the same
    width, the one with the most KV groups is taken, unless `kv_heads` fixes their number. `sparsity` is rounded to the
    nearest layout.

    >>> target_widths(Widths(kv_heads=3, group=3, mlp=1536), 64, sparsity=0.25)
    Widths(kv_heads=3, group=2, mlp=1152)
    """
    _require_within("attention width", attention, now.heads * head_dim)
    _require_within("number of KV heads", kv_heads, now.kv_heads)
    _require_within("MLP width", mlp, now.mlp)
    kept_share = 1 - as_fraction(sparsity or 0)
    attention_width = attention or math.floor(kept_share * now.heads * head_dim)
    mlp_width = mlp or max(min(1, now.mlp), math.floor(kept_share * now.mlp))
    if not now.heads:
        return now._replace(mlp=mlp_width)

    group_counts = [kv_heads] if kv_heads else range(1, now.kv_heads + 1)
    layouts = _layouts(group_counts, range(1, now.group + 1), mlp_width)
    # Of two that are equally near, the one with more heads wins, and then the one with more groups.
    best = min(layouts, key=lambda x: (abs(x.heads * head_dim - attention_width), -x.heads, -x.kv_heads))
    if attention and best.heads * head_dim != attention:
        possible = sorted({layout.heads * head_dim for layout in layouts})
        below = [width for width in possible if width < attention]
        above = [width for width in possible if width > attention]
        raise InputError(
            f"No layout of heads gives an attention width of {attention:,}: heads have size {head_dim}, and each of "
            f"{kv_heads or f'up to {now.kv_heads}'} KV groups keeps the same number, up to {now.group}. "
            f"The nearest widths are: {', '.join(map(str, below[-1:] + above[:1]))}."
        )
    return best


def shots(now: Widths, target: Widths, head_dim: int, count: int, tokens: int = 0) -> list[Shot]:
    """Return `count` shots from the widths `now` to the `target`. Each removes an equal part of what is left to remove.

    They train on `tokens` in all. With P = tokens / count, shot i trains on P / 2 + P (i - 1) / (count - 1) tokens, at
    2 i / count times the learning rate. A single shot has no training. Of two shots, the first has P tokens at the
    learning rate itself, and the second has none.
    """
    mean_tokens = Fraction(tokens, count)
    schedule = []
    for number in range(1, count + 1):
        now = _next_widths(now, target, head_dim, shots_left=count - number + 1)
        if count > 2:
            shot_tokens = math.floor(mean_tokens / 2 + mean_tokens * (number - 1) / (count - 1))
            schedule.append(Shot(now, shot_tokens, lr_factor=2 * number / count))
        else:
            shot_tokens = math.floor(mean_tokens) if number < count else 0
            schedule.append(Shot(now, shot_tokens, lr_factor=1.0))
    return schedule


def _next_widths(now: Widths, target: Widths, head_dim: int, shots_left: int) -> Widths:
    def toward(current: int, final: int) -> int:
        return current - (current - final) // shots_left

    # The heads round up to a layout that still contains the final one, with as many groups as possible.
    attention_width = toward(now.heads * head_dim, target.heads * head_dim)
    group_counts = range(target.kv_heads, now.kv_heads + 1)
    group_sizes = range(target.group, now.group + 1)
    layouts = _layouts(group_counts, group_sizes, toward(now.mlp, target.mlp))
    wide_enough = [layout for layout in layouts if layout.heads * head_dim >= attention_width]
    return min(wide_enough, key=lambda layout: (layout.heads, -layout.kv_heads))


def _layouts(group_counts: Iterable[int], group_sizes: Iterable[int], mlp: int) -> list[Widths]:
    return [Widths(kv_heads, group, mlp) for kv_heads, group in product(group_counts, group_sizes)]


def _require_within(what: str, wanted: int | None, present: int) -> None:
    if wanted is not None and not 1 <= wanted <= present:
        raise InputError(f"The target {what} is {wanted:,}. It must be from 1 to the present {present:,}.")
