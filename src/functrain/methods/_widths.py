"""The widths, tokens and learning rates of multi-shot pruning (Shen et al., 2024), from shapes alone."""

import math
from fractions import Fraction
from typing import NamedTuple

from functrain.axes import Axes, kind_of, sizes
from functrain.errors import InputError
from functrain.sparse._select import as_fraction
from functrain.tree import Params


class Widths(NamedTuple):
    """The inner widths of a block."""

    kv_heads: int
    group: int
    """Query heads for each KV head."""
    mlp: int

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @classmethod
    def of(cls, axes: Axes, params: Params) -> "Widths":
        """The widest of each, over the layers. In a model with experts, `mlp` is theirs."""
        size_of = sizes(axes, params)
        widest = cls(*(max(size_of[axis] for axis in axes.of_kind(kind)) for kind in cls._fields))
        experts = [size_of[axis.replace("experts", "mlp")] for axis in size_of if kind_of(axis) == "experts"]
        return widest._replace(mlp=max(experts, default=widest.mlp))


class Shot(NamedTuple):
    """One cut, and the training after it."""

    widths: Widths
    tokens: int
    """How many to train on after the cut."""
    lr_factor: float


def target_widths(
    now: Widths,
    head_dim: int,
    *,
    sparsity: float | None = None,
    attention: int | None = None,
    kv_heads: int | None = None,
    mlp: int | None = None,
) -> Widths:
    """Where pruning ends. `attention` (heads x head size) and `mlp` each override `sparsity`; with neither, one stays.

    Heads go as whole KV groups, or as many from each group. Of the layouts that give a width, the one with the most
    groups is taken, unless `kv_heads` says how many. `sparsity` rounds to the nearest layout. `now` are the present
    widths.

    >>> target_widths(Widths(kv_heads=3, group=3, mlp=1536), 64, sparsity=0.25)
    Widths(kv_heads=3, group=2, mlp=1152)
    """
    present = {"attention width": now.heads * head_dim, "number of KV heads": now.kv_heads, "MLP width": now.mlp}
    for (name, limit), wanted in zip(present.items(), (attention, kv_heads, mlp), strict=True):
        if wanted is not None and not 1 <= wanted <= limit:
            raise InputError(f"The target {name} is {wanted:,}. It must be from 1 to the present {limit:,}.")
    kept = 1 - as_fraction(sparsity or 0)
    layouts = [(g, q) for g in range(1, now.kv_heads + 1) for q in range(1, now.group + 1) if kv_heads in (None, g)]
    width = attention or math.floor(kept * now.heads * head_dim)
    groups, group = min(layouts, key=lambda at: (abs(math.prod(at) * head_dim - width), -math.prod(at), -at[0]))
    if attention and groups * group * head_dim != attention:
        possible = sorted({g * q * head_dim for g, q in layouts})
        nearest = [w for w in possible if w < attention][-1:] + [w for w in possible if w > attention][:1]
        raise InputError(
            f"No layout of heads gives an attention width of {attention:,}: heads have size {head_dim}, and each of "
            f"{kv_heads or f'up to {now.kv_heads}'} KV groups keeps the same number, up to {now.group}. "
            f"The nearest widths are: {', '.join(map(str, nearest))}."
        )
    return Widths(groups, group, mlp or max(1, math.floor(kept * now.mlp)))


def shots(now: Widths, target: Widths, head_dim: int, count: int, tokens: int = 0) -> list[Shot]:
    """`count` cuts from `now` to `target`, each removing an equal part of what is left, with `tokens` between them.

    With P = tokens / count, shot i trains on P / 2 + P (i - 1) / (count - 1) tokens at 2 i / count times the learning
    rate. One shot has no training. Of two, the first has P tokens at the learning rate itself, and the second none.
    `now` and `target` are `Widths`. It returns a `Shot` for each cut.
    """
    found, share = [], Fraction(tokens, count)
    for number in range(1, count + 1):
        now = _next_widths(now, target, head_dim, count - number + 1)
        if count <= 2:
            found.append(Shot(now, math.floor(share) * (number < count), 1.0))
        else:
            found.append(Shot(now, math.floor(share / 2 + share * (number - 1) / (count - 1)), 2 * number / count))
    return found


def _next_widths(now: Widths, target: Widths, head_dim: int, left: int) -> Widths:
    def toward(current: int, goal: int) -> int:
        return current - (current - goal) // left

    width = toward(now.heads * head_dim, target.heads * head_dim)
    between = ((g, q) for g in range(target.kv_heads, now.kv_heads + 1) for q in range(target.group, now.group + 1))
    layouts = [layout for layout in between if math.prod(layout) * head_dim >= width]
    return Widths(*min(layouts, key=lambda layout: (math.prod(layout), -layout[0])), toward(now.mlp, target.mlp))
