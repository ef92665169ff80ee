"""How many units of a kind are gone by each step."""

import math
from dataclasses import dataclass
from fractions import Fraction

from functrain.axes import Axes, sizes
from functrain.errors import InputError
from functrain.prune._select import Scope
from functrain.sparse._select import as_fraction
from functrain.tree import Params

_USUAL_CUTS = 20
_LONGEST_USUAL_INTERVAL = 50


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
        """Return how many units are gone once this step has been taken."""
        cuts = max(0, step // self.interval - self.warmup // self.interval)
        return min(self.goal, math.floor(cuts * self.per_cut))

    @property
    def last_cut(self) -> int:
        """The last cut falls on this step. It is 0 if the plan removes nothing."""
        if not self.goal:
            return 0
        cuts = math.ceil(self.goal / self.per_cut)
        return (self.warmup // self.interval + cuts) * self.interval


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
    """Return the plan that removes ceil(`sparsity` x total) units of a kind, `number` of them every `interval` steps.

    Whichever of those two is not given is chosen so that the last cut falls halfway through the `steps` of the run. A
    plan that cannot end within them is refused. No cut falls within the first `warmup` steps. With `round_to` or
    `scope="layer"`, the goal rises to the next count that those allow.
    """
    if not 0 <= sparsity < 1:
        raise InputError(f"The {kind} sparsity is {sparsity}. It is the share removed: at least 0, and below 1.")
    if any(value is not None and value < 1 for value in (interval, number, round_to)):
        raise InputError(f"The {kind} schedule's interval, number and round_to must each be at least 1.")
    if sparsity:
        axes.require_maskable(kind)
    size_of = sizes(axes, params)
    # A wrapped module has no axes for the kinds that it cannot cut.
    is_absent = not axes.has(kind) and kind in axes.uncuttable
    widths = [] if is_absent else [size_of[axis] for axis in axes.of_kind(kind)]
    if not sparsity:
        return Plan(kind, sum(widths), goal=0, warmup=warmup, interval=1, per_cut=Fraction(1))
    goal = _goal(kind, widths, sparsity, scope, round_to)

    halfway = max(steps // 2, warmup + 1)
    if number:
        interval = interval or _longest_interval(warmup, halfway, cuts=math.ceil(goal / number))
        per_cut = Fraction(number)
    else:
        interval = interval or _usual_interval(warmup, halfway)
        cuts = max(1, halfway // interval - warmup // interval)
        per_cut = Fraction(goal, cuts)
    schedule = Plan(kind, sum(widths), goal, warmup, interval, per_cut, scope, round_to)
    if schedule.last_cut > steps:
        raise InputError(
            f"The {kind} schedule cannot reach its target: after a warm-up of {warmup} steps, with a cut every "
            f"{interval}, only {schedule.gone_by(steps):,} of {goal:,} units are gone by step {steps:,}. Train for at "
            f"least {schedule.last_cut:,} steps, or cut sooner, more often or more at a time."
        )
    return schedule


def _goal(kind: str, widths: list[int], sparsity: float, scope: Scope, round_to: int) -> int:
    """Return the fewest units to remove that reach the sparsity and leave widths that `scope` and `round_to` allow."""
    total = sum(widths)
    most_kept = total - math.ceil(as_fraction(sparsity) * total)
    fewest_kept = sum(min(width, round_to) for width in widths)
    if most_kept < fewest_kept:
        highest_sparsity = math.floor(1e4 * (1 - fewest_kept / total)) / 1e4
        raise InputError(
            f"A {kind} sparsity of {sparsity} cannot be reached: it leaves {most_kept} of {total} units, and each of "
            f"{len(widths)} axes keeps at least {round_to}. Use at most {highest_sparsity}."
        )

    # Each axis is first rounded down to a multiple, unless it is narrower than one.
    rounded = [width - width % round_to if width >= round_to else width for width in widths]
    if scope == "layer":
        # The widest axes lose units first, so every axis ends at or below one common limit.
        limits = range(round_to, max(widths) + 1, round_to)
        kept_under_limits = [sum(min(width, limit) for width in rounded) for limit in limits]
        kept = max(count for count in kept_under_limits if count <= most_kept)
    else:
        groups_to_remove = max(0, math.ceil((sum(rounded) - most_kept) / round_to))
        kept = sum(rounded) - groups_to_remove * round_to
    return total - kept


def _longest_interval(warmup: int, halfway: int, cuts: int) -> int:
    """Return the longest interval at which so many cuts fall between the warm-up and the step `halfway`, or else 1."""
    for interval in range(halfway // cuts, 0, -1):
        if (warmup // interval + cuts) * interval <= halfway:
            return interval
    return 1


def _usual_interval(warmup: int, halfway: int) -> int:
    """Return an interval for about 20 cuts, shortened so that the last one falls as near to `halfway` as it can."""
    usual = min(max(1, (halfway - warmup) // _USUAL_CUTS), _LONGEST_USUAL_INTERVAL)
    return min(range(usual, usual // 2, -1), key=lambda interval: halfway % interval)
