"""This module looks up the built-in probes by name."""

from collections.abc import Callable, Mapping
from typing import Any

from functrain.errors import require_among
from functrain.probes._curvature import adam_sharpness, sharpness, spectrum
from functrain.probes._experts import expert_load
from functrain.probes._noise import gradient_noise
from functrain.probes._trajectory import by_layer, convexity, cosines, diagnostics, smoothness
from functrain.train import Probe

KNOWN: Mapping[str, Callable[..., Probe]] = {
    make.__name__: make
    for make in (
        diagnostics,
        convexity,
        smoothness,
        sharpness,
        adam_sharpness,
        spectrum,
        gradient_noise,
        cosines,
        by_layer,
        expert_load,
    )
}


def by_name(name: str, **settings: Any) -> Probe:
    """Return the built-in probe of that name, with `settings` as its arguments."""
    require_among("probe", name, KNOWN)
    return KNOWN[name](**settings)
