"""A probe takes measurements inside the step. It sees the gradient before the update, and changes only its own state.

This example probes f(x) = x1^2 + 3 x2^2, whose Hessian has the eigenvalues 2 and 6.

>>> bowl = lambda x, batch, key: (x[0] ** 2 + 3 * x[1] ** 2, 1)
>>> chosen = {"sharp": sharpness(2), "gap": convexity(), "smooth": smoothness(), "turn": by_name("cosines")}
>>> step = ft.make_step(bowl, ft.optim.record_update(ft.optim.sgdm(0.1)), probes=chosen | {"all": diagnostics()})
>>> state, _ = step(step.init(torch.ones(2)), {})
>>> metrics = step(state, {})[1]
>>> round(metrics["sharpness"].item(), 3), bool(metrics["convexity/gap"] < 0)
(6.0, True)
"""

from functrain.probes._basic import grad_ema, probe, snapshot, unmasked_grads
from functrain.probes._curvature import adam_sharpness, sharpness, spectrum
from functrain.probes._experts import expert_load
from functrain.probes._named import by_name
from functrain.probes._noise import gradient_noise
from functrain.probes._trajectory import by_layer, convexity, cosines, diagnostics, smoothness

__all__ = [
    "adam_sharpness",
    "by_layer",
    "by_name",
    "convexity",
    "cosines",
    "diagnostics",
    "expert_load",
    "grad_ema",
    "gradient_noise",
    "probe",
    "sharpness",
    "smoothness",
    "snapshot",
    "spectrum",
    "unmasked_grads",
]
