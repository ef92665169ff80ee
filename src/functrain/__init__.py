"""Train, inspect and shrink language models with pure functions on `torch.func`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from functrain.errors import InputError

if TYPE_CHECKING:
    from functrain import (
        autodiff,
        axes,
        curvature,
        data,
        evaluate,
        io,
        losses,
        masks,
        methods,
        models,
        optim,
        overlays,
        parallel,
        passes,
        probes,
        progress,
        prune,
        quant,
        random,
        run,
        schedules,
        sparse,
        testing,
        train,
        tree,
    )
    from functrain.io import load, load_checkpoint, save
    from functrain.losses import Aux
    from functrain.methods import compress, quantize
    from functrain.models import Bundle, from_module
    from functrain.optim import Transform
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

# The other names in `__all__` are packages.
_PACKAGE_OF = {
    "load": "io",
    "load_checkpoint": "io",
    "save": "io",
    "Aux": "losses",
    "compress": "methods",
    "quantize": "methods",
    "Bundle": "models",
    "from_module": "models",
    "Transform": "optim",
    "compare": "run",
    "fit": "run",
    "load_metrics": "run",
    "Probe": "train",
    "TrainState": "train",
    "View": "train",
    "loop": "train",
    "make_step": "train",
    "sweep": "train",
}

if not TYPE_CHECKING:
    # Names load on first use, so that `functrain --help` does not wait for torch.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'functrain' has no attribute {name!r}")
        if name in _PACKAGE_OF:
            value = getattr(import_module(f"functrain.{_PACKAGE_OF[name]}"), name)
        else:
            value = import_module(f"functrain.{name}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
