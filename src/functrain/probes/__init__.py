"""Measurements taken inside the step. A probe sees the gradient before the update, and changes no state but its own."""

from functrain.probes._basic import grad_ema, probe, snapshot
from functrain.probes._curvature import adam_sharpness, sharpness
from functrain.probes._named import KNOWN, by_name
from functrain.probes._noise import gradient_noise
from functrain.probes._trajectory import by_layer, convexity, cosines, diagnostics, smoothness

__all__ = [
    "KNOWN", "adam_sharpness", "by_layer", "by_name", "convexity", "cosines", "diagnostics", "grad_ema",
    "gradient_noise", "probe", "sharpness", "smoothness", "snapshot",
]  # fmt: skip
