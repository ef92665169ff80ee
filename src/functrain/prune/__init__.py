"""Removing whole units. Score, selection, schedule and surgery are separate choices, and none of them names a layer."""

from functrain.prune._gradual import gradual, progress
from functrain.prune._plan import Plan, plan
from functrain.prune._scores import attribution, magnitude, random_scores
from functrain.prune._select import lowest
from functrain.prune._surgery import cut, shrink

__all__ = [
    "Plan", "attribution", "cut", "gradual", "lowest", "magnitude", "plan", "progress", "random_scores", "shrink",
]  # fmt: skip
