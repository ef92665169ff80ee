"""Removing whole units. Score, selection, schedule and surgery are separate choices, and none of them names a layer."""

from functrain.prune._channels import taylor
from functrain.prune._gradual import gradual, progress
from functrain.prune._narrow import Narrowed, narrow
from functrain.prune._plan import Plan, plan
from functrain.prune._scores import attribution, magnitude, random_scores
from functrain.prune._select import lowest
from functrain.prune._shots import Shot, Widths, shots, target_widths
from functrain.prune._surgery import cut, require_sliceable, shrink

__all__ = [
    "Narrowed", "Plan", "Shot", "Widths", "attribution", "cut", "gradual", "lowest", "magnitude", "narrow", "plan",
    "progress", "random_scores", "require_sliceable", "shots", "shrink", "target_widths", "taylor",
]  # fmt: skip
