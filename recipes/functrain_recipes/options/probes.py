"""The probes that --probes names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import functrain as ft
from functrain import InputError
from functrain_recipes.options.training import TrainOptions
from functrain_recipes.options.user_code import defined_in


def load_probes(options: TrainOptions, bundle: ft.Bundle) -> dict[str, ft.Probe]:
    """Return the probes of --probes, each with its interval."""
    probes = {}
    for entry in ",".join(options.probes).split(","):
        if not entry:
            continue
        name, interval = _name_and_interval(entry)
        if ".py:" in name:
            file, _, name = name.rpartition(":")
            probe = _users_probe(Path(file), name)
        else:
            name = name.replace("-", "_")
            probe = ft.probes.by_name(name, **_settings(name, options, bundle))
        if interval is not None:
            probe = probe.every(interval)
        elif probe.interval == 1:
            probe = probe.every(options.probe_every)
        probes[name] = probe
    return probes


def _name_and_interval(entry: str) -> tuple[str, int | None]:
    if "@" not in entry:
        return entry, None
    name, _, interval = entry.rpartition("@")
    if not interval.isdecimal():
        raise InputError(f"--probes {entry}: after @ comes the interval in steps, as in sharpness@50.")
    return name, int(interval)


def _settings(name: str, options: TrainOptions, bundle: ft.Bundle) -> dict[str, Any]:
    """Return the arguments that a built-in probe takes from the run."""
    if name == "expert_load":
        return {"model": bundle.model}
    if name == "adam_sharpness":
        if options.optimizer.replace("_", "-") not in ("adamw", "adam", "averaged-adamw", "schedule-free"):
            raise InputError("The adam_sharpness probe needs --optimizer adamw or adam. Use sharpness instead.")
        return {"b2": options.beta2}
    if name == "gradient_noise":
        if options.batch_size < 2:
            raise InputError("The gradient_noise probe compares rows, so it needs a --batch-size of at least 2.")
        return {"rows": min(options.micro_batch_size or 1, options.batch_size // 2)}
    return {}


def _users_probe(file: Path, name: str) -> ft.Probe:
    probe = defined_in("--probes", file, name)
    if not isinstance(probe, ft.Probe):
        raise InputError(f"{file} defines no probe {name!r}. Put @functrain.probes.probe on a function of the view.")
    return probe
