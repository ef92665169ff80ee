"""How many units of a kind are gone by each step."""

import math
from dataclasses import dataclass
from fractions import Fraction

from functrain.axes import Axes, sizes
from functrain.errors import InputError
from functrain.prune._select import Scope
from functrain.sparse._select import as_fraction
from functrain.tree import Params

_USUAL_CUTS, _LONGEST_USUAL_INTERVAL = 20, 50


@dataclass(frozen=True)
class Plan:
    """Cuts fall on the multiples of `interval` after step `warmup`, until `goal` of the `total` units are gone."""

    kind: str
    total: int
    goal: int
    warmup: int
    interval: int
    per_cut: Fraction
    scope: Scope = "global"
    round_to: int = 1

    def gone_by(self, step: int) -> int:
        """How many units are gone once this step has been taken."""
        cuts = max(0, step // self.interval - self.warmup // self.interval)
        return min(self.goal, math.floor(cuts * self.per_cut))

    @property
    def last_cut(self) -> int:
        return (self.warmup // self.interval + math.ceil(self.goal / self.per_cut)) * self.interval if self.goal else 0


def plan(
    axes: Axes,
    params: Params,
    kind: str,
    sparsity: float,
    *,
    steps: int,
    warmup: int = 0,
    interval: int | None = None,
    number: int | None = None,
    scope: Scope = "global",
    round_to: int = 1,
) -> Plan:
    """Remove ceil(sparsity x total) units, `number` every `interval` steps; an error if `steps` are too few for that.

    Whichever of the two is not given is chosen so that the last cut falls halfway through the run. With `round_to` or
    `scope="layer"` the goal rises to the next count that those allow. No cut falls within the first `warmup` steps.
    """
    if not 0 <= sparsity < 1:
        raise InputError(f"The {kind} sparsity is {sparsity}. It is the share removed: at least 0, and below 1.")
    if any(value is not None and value < 1 for value in (interval, number, round_to)):
        raise InputError(f"The {kind} schedule's interval, number and round_to must each be at least 1.")
    size_of = sizes(axes, params)
    widths = [size_of[axis] for axis in axes.of_kind(kind)]
    if not sparsity:
        return Plan(kind, sum(widths), 0, warmup, 1, Fraction(1))
    axes.require_cuttable(kind)
    goal = _goal(kind, widths, sparsity, scope, round_to)

    halfway = max(steps // 2, warmup + 1)
    interval = interval or _interval(warmup, halfway, number and math.ceil(goal / number))
    per_cut = Fraction(number) if number else Fraction(goal, max(1, halfway // interval - warmup // interval))
    found = Plan(kind, sum(widths), goal, warmup, interval, per_cut, scope, round_to)
    if found.last_cut > steps:
        raise InputError(
            f"The {kind} schedule cannot reach its target: after a warm-up of {warmup} steps, with a cut every "
            f"{interval}, only {found.gone_by(steps):,} of {goal:,} units are gone by step {steps:,}. Train for at "
            f"least {found.last_cut:,} steps, or cut sooner, more often or more at a time."
        )
    return found


def _goal(kind: str, widths: list[int], sparsity: float, scope: Scope, round_to: int) -> int:
    total = sum(widths)
    # Through a decimal string, since 0.1 x 30 is above 3 in floating point.
    most_kept = total - math.ceil(as_fraction(sparsity) * total)
    rounded = [max(width - width % round_to, min(width, round_to)) for width in widths]
    fewest = sum(min(width, round_to) for width in widths)
    if most_kept < fewest:
        raise InputError(
            f"A {kind} sparsity of {sparsity} cannot be reached: it leaves {most_kept} of {total} units, and each of "
            f"{len(widths)} axes keeps at least {round_to}. Use at most {math.floor(1e4 * (1 - fewest / total)) / 1e4}."
        )
    if scope == "layer":
        levels = (sum(min(width, level) for width in rounded) for level in range(round_to, max(widths) + 1, round_to))
        return total - max(kept for kept in levels if kept <= most_kept)
    return total - sum(rounded) + max(0, math.ceil((sum(rounded) - most_kept) / round_to)) * round_to


def _interval(warmup: int, halfway: int, cuts: int | None) -> int:
    span = halfway - warmup
    if cuts:
        return next((gap for gap in range(halfway // cuts, 0, -1) if (warmup // gap + cuts) * gap <= halfway), 1)
    usual = min(max(1, span // _USUAL_CUTS), _LONGEST_USUAL_INTERVAL)
    return min(range(usual, usual // 2, -1), key=lambda gap: halfway % gap)
