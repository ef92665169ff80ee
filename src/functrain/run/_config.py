"""A run's `config.json`: what makes it this run, and what may change on resuming."""

import glob
import hashlib
import json
import logging
import math
import platform
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from functrain import __version__, parallel
from functrain._files import read_json, require_format, strict, write_json
from functrain._runtime.kernels import matmul_kernel
from functrain.errors import InputError

log = logging.getLogger("functrain")

FORMAT = 2
CONFIG = "config.json"
_SAMPLED_TEXT = ("self.jsonl", "self-eval.jsonl")  # a model writes these before its run can begin
_FINGERPRINTS_OF_THE_SPLIT = ("data", "first batch")
_OTHER_OUT = "Name another `out`"


@dataclass(frozen=True)
class RunConfig:
    """A run's config identifies it by its options and inputs. A run folder resumes only under a matching config."""

    options: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    command: str | None = None
    adjustable: Collection[str] = ()
    """The options and fingerprints that may change on resuming, such as how often to log."""
    derived: Collection[str] = ()
    """The options that were worked out from the others, not given."""
    fingerprints: Mapping[str, Any] = field(default_factory=dict)
    """These values identify the run's inputs, such as a hash of its data. A float may differ by rounding."""
    extensible: Collection[str] = ()
    """The options that may grow on resuming, such as the number of steps."""
    movable: Collection[str] = ()
    """The options that name files which a fingerprint covers, and which may therefore move."""
    unspent: Collection[str] = ()
    """The options that may still change, since only a later stage depends on them."""


def read_config(file: str | Path) -> dict[str, Any]:
    """Read a run's `config.json`, and raise if the file is anything else."""
    saved = read_json(Path(file))
    if "format" in saved:
        require_format(Path(file), saved, FORMAT)
    kinds = {
        "options": dict,
        "derived": list,
        "fingerprints": dict,
        "machine": dict,
        "earlier": list,
        "added": list,
        "as_derived": dict,
        "seals": dict,
    }
    if "options" not in saved or not all(isinstance(saved.get(name, kind()), kind) for name, kind in kinds.items()):
        raise InputError(f"{file} is not the config.json of a run.")
    return {"command": None, "fingerprints": {}} | saved


def edited_options(saved: Mapping[str, Any]) -> list[str]:
    """Return the options that someone has edited in the `saved` config, which comes from `read_config`."""
    # Format 1 has no seals, and tells only of the options that were derived.
    seals = saved.get("seals") or {name: _seal(value) for name, value in saved.get("as_derived", {}).items()}
    return [
        name for name, seal in seals.items() if name not in saved["options"] or _seal(saved["options"][name]) != seal
    ]


def _seal(value: Any) -> str:
    """Return a short hash that is stored beside an option, so that an edit by hand shows."""
    return hashlib.sha256(json.dumps(strict(value), sort_keys=True).encode()).hexdigest()[:8]


def require_run_folder(out: Path) -> None:
    """Raise unless `out` is new, is empty, or holds a run."""
    for path in (out, *out.parents):
        if path.is_file():
            raise InputError(f"{path} is a file, and a run needs a folder. {_OTHER_OUT}.")
    is_empty = not out.exists() or all(
        entry.name.startswith(".") or entry.name in _SAMPLED_TEXT for entry in out.iterdir()
    )
    if not (is_empty or holds_run(out)):
        raise InputError(f"{out} is not empty, and is not a functrain run. {_OTHER_OUT}.")


def holds_run(out: Path) -> bool:
    return (out / CONFIG).is_file() and "options" in read_json(out / CONFIG)


@parallel.once
def check_folder(out: str | Path, config: RunConfig) -> None:
    """Raise unless `out` is new, empty, or holds the run that `config` describes. It writes nothing."""
    out = Path(out)
    require_run_folder(out)
    if not holds_run(out):
        return
    saved = read_config(out / CONFIG)
    if saved["command"] != config.command:
        raise InputError(f"{out} holds a different run, made by {saved['command'] or 'a script'}. {_OTHER_OUT}.")
    for name in edited_options(saved):
        if name in config.options and name not in (*config.adjustable, *config.movable):
            raise InputError(
                f"{name} was edited in {out / CONFIG}, and the run in that folder did not use the new value. "
                f"{_OTHER_OUT} to start a run with it, or undo the edit."
            )

    is_older = saved.get("format") == 1
    if changed := _changed_options(saved, config, is_older):
        now = strict(config.options)
        differences = "; ".join(
            f"{name} is {saved['options'][name]} there and {now[name]} here" for name in changed[:3]
        )
        raise InputError(
            f"{out} holds a different run: {differences}. {_OTHER_OUT}, or repeat its options to resume it."
        )
    for name in _changed_fingerprints(saved, config):
        if not (is_older and name in _FINGERPRINTS_OF_THE_SPLIT):
            raise InputError(f"{out} holds a different run: the {name} changed since it began. {_OTHER_OUT}.")


def _changed_options(saved: Mapping[str, Any], config: RunConfig, is_older: bool) -> list[str]:
    """Return the options that keep the run from resuming. If the user gave some of them, those alone are named."""
    now = strict(config.options)
    then = saved["options"]
    # An option that a later release added is absent from an older run, and is no difference.
    changed = [name for name in now if name in then and not _is_harmless(config, name, then[name], now[name])]
    given = [name for name in changed if name not in config.derived]
    if is_older:  # An older run resumes with the current defaults and the current data split.
        return [name for name in given if now[name] is not None or name not in saved.get("derived", ())]
    return given or changed


@parallel.once
def was_split_otherwise(out: Path, config: RunConfig) -> bool:
    """Tell whether the run in `out`, which passes `check_folder`, began with an earlier release's split of its data."""
    return holds_run(out) and bool(_changed_fingerprints(read_config(out / CONFIG), config))


def _changed_fingerprints(saved: Mapping[str, Any], config: RunConfig) -> list[str]:
    def differs(then: Any, now: Any) -> bool:
        if isinstance(then, float) and isinstance(now, float):
            return not math.isclose(then, now, rel_tol=1e-5)  # another processor may add it up in another order
        return bool(then != now)

    free = (*config.adjustable, *config.unspent)
    now = strict(config.fingerprints)
    then = saved["fingerprints"]
    return [name for name in now if name in then and name not in free and differs(then[name], now[name])]


def _is_harmless(config: RunConfig, name: str, then: Any, now: Any) -> bool:
    if then == now or name in (*config.adjustable, *config.unspent):
        return True
    if None in (then, now):
        return False
    if name in config.movable:
        return _have_moved(then, now)
    return name in config.extensible and now > then


def _have_moved(then: Any, now: Any) -> bool:
    """Tell whether each path that differs, of one or of a list, now names something that exists."""
    old_paths = then if isinstance(then, list) else [then]
    new_paths = now if isinstance(now, list) else [now]
    if len(old_paths) != len(new_paths):
        return False
    return all(old == new or _exists(str(new)) for old, new in zip(old_paths, new_paths, strict=True))


def _exists(source: str) -> bool:
    without_weight = source.rpartition(":")[0]  # in a data mixture, a weight may follow the path
    return any(path and (glob.glob(path) or Path(path).exists()) for path in (source, without_weight))  # noqa: PTH207


@parallel.once
def first_options(out: str | Path) -> dict[str, Any]:
    """Return the options that the run in `out` began with, or none if there is no run."""
    if not holds_run(Path(out)):
        return {}
    saved = read_config(Path(out, CONFIG))
    options = dict(saved["options"])
    for change in reversed(saved.get("earlier", ())):
        options |= change["options"]
    return {name: value for name, value in options.items() if name not in saved.get("added", ())}


@parallel.once
def write_config(out: Path, config: RunConfig, step: int) -> None:
    """Write `config.json` for a run that begins, or that resumes from `step`."""
    machine = {"threads": torch.get_num_threads(), "matmul": matmul_kernel(), "torch": str(torch.__version__)}
    if parallel.size() > 1:
        machine["ranks"] = parallel.size()
    before = read_json(out / CONFIG) if (out / CONFIG).exists() else {"machine": machine, "fingerprints": {}}
    if before["machine"] != machine:
        log.warning(f"This run began with {before['machine']} and goes on with {machine}, so its last bits differ.")
    versions = {"functrain": __version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("torch", "transformers")}
    content = {
        "format": FORMAT,
        "command": config.command,
        "options": config.options,
        "derived": sorted(config.derived),
        "seals": {name: _seal(value) for name, value in config.options.items()},
        "fingerprints": {**before["fingerprints"], **config.fingerprints},
        **_history(before, strict(config.options), step),
        "versions": versions,
        "machine": machine,
    }
    write_json(out / CONFIG, content)


def _history(before: Mapping[str, Any], options: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Return the values that options had `earlier` in the run, and the options that were `added` since it began."""
    then = before.get("options", {})
    earlier = list(before.get("earlier", ()))
    if changed := {name: value for name, value in then.items() if options.get(name, value) != value}:
        earlier.append({"until_step": step, "options": changed})
    added = {*before.get("added", ()), *(options.keys() - then.keys())}
    history: dict[str, Any] = {}
    if earlier:
        history["earlier"] = earlier
    if then and added:
        history["added"] = sorted(added)
    return history
