"""Train, inspect and shrink language models with pure functions on `torch.func`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from functrain.errors import InputError

if TYPE_CHECKING:
    from functrain import (  # noqa: I001
        autodiff,
        axes,
        curvature,
        data,
        evaluate,
        io,
        losses,
        masks,
        models,
        optim,
        overlays,
        parallel,
        passes,
        probes,
        progress,
        prune,
        quant,
        methods,
        random,
        run,
        schedules,
        sparse,
        testing,
        train,
        tree,
    )
    from functrain.methods import compress
    from functrain.models import Bundle
    from functrain.io import load
    from functrain.io import load_checkpoint
    from functrain.io import save
    from functrain.losses import Aux
    from functrain.models import from_module
    from functrain.optim import Transform
    from functrain.methods import quantize
    from functrain.run import compare, fit, load_metrics
    from functrain.train import Probe, TrainState, View, loop, make_step, sweep

__version__ = "0.2.0"

__all__ = [
    "Aux",
    "Bundle",
    "InputError",
    "Probe",
    "TrainState",
    "Transform",
    "View",
    "autodiff",
    "axes",
    "compare",
    "compress",
    "curvature",
    "data",
    "evaluate",
    "fit",
    "from_module",
    "io",
    "load",
    "load_checkpoint",
    "load_metrics",
    "loop",
    "losses",
    "make_step",
    "masks",
    "methods",
    "models",
    "optim",
    "overlays",
    "parallel",
    "passes",
    "probes",
    "progress",
    "prune",
    "quant",
    "quantize",
    "random",
    "run",
    "save",
    "schedules",
    "sparse",
    "sweep",
    "testing",
    "train",
    "tree",
]

_HOMES = {
    "io": ("Bundle", "load", "load_checkpoint", "save"),
    "losses": ("Aux",),
    "models": ("from_module",),
    "optim": ("Transform",),
    "methods": ("compress", "quantize"),
    "run": ("compare", "fit", "load_metrics"),
    "train": ("Probe", "TrainState", "View", "loop", "make_step", "sweep"),
}

if not TYPE_CHECKING:
    # Names load on first use, so that `functrain --help` does not wait for torch.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'functrain' has no attribute {name!r}")
        home = next((module for module, names in _HOMES.items() if name in names), None)
        found = getattr(import_module(f"functrain.{home}"), name) if home else import_module(f"functrain.{name}")
        globals()[name] = found
        return found

    def __dir__() -> list[str]:
        return __all__
