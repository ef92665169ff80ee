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
_OWN_TEXT = ("self.jsonl", "self-eval.jsonl")  # a model writes these before its run can begin
_OF_THE_SPLIT = ("data", "first batch")  # fingerprints
_OTHER_OUT = "Name another `out`"


@dataclass(frozen=True)
class RunConfig:
    """What makes a run this run. A folder resumes only under the same one."""

    options: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    command: str | None = None
    adjustable: Collection[str] = ()
    """The options and fingerprints that may change on resuming, such as how often to log."""
    derived: Collection[str] = ()
    """The options that were worked out from the others, not given."""
    fingerprints: Mapping[str, Any] = field(default_factory=dict)
    """What stands for the run's inputs, such as a hash of its data. A float may differ by rounding."""
    extensible: Collection[str] = ()
    """The options that may grow on resuming, such as the number of steps."""
    movable: Collection[str] = ()
    """The options that name files which a fingerprint covers, and which may therefore move."""
    unspent: Collection[str] = ()
    """The options that may still change, since only a later stage depends on them."""


def read_config(file: str | Path) -> dict[str, Any]:
    """A run's `config.json`."""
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
    """The options that someone has changed in the `saved` config, as `read_config` gives it, since its run wrote it."""
    # Format 1 has no seals, and tells only of the options that were derived.
    seals = saved.get("seals") or {name: _seal(value) for name, value in saved.get("as_derived", {}).items()}
    return [
        name for name, seal in seals.items() if name not in saved["options"] or _seal(saved["options"][name]) != seal
    ]


def _seal(value: Any) -> str:
    return hashlib.sha256(json.dumps(strict(value), sort_keys=True).encode()).hexdigest()[:8]


def require_run_folder(out: Path) -> None:
    """Raise unless `out` is new, is empty, or holds a run."""
    for path in (out, *out.parents):
        if path.is_file():
            raise InputError(f"{path} is a file, and a run needs a folder. {_OTHER_OUT}.")
    is_empty = not out.exists() or all(entry.name.startswith(".") or entry.name in _OWN_TEXT for entry in out.iterdir())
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

    # An option that a later release added is absent from an older run, and is no difference.
    now, then = strict(config.options), saved["options"]
    changed = [name for name in now if not _is_harmless(config, name, then.get(name, now[name]), now[name])]
    typed = [name for name in changed if name not in config.derived]
    is_older = saved.get("format") == 1
    if is_older:  # it goes on with today's defaults, and with today's split of its data
        changed = [name for name in typed if now[name] is not None or name not in saved.get("derived", ())]
    else:
        changed = typed or changed
    if changed:
        differences = "; ".join(f"{name} is {then[name]} there and {now[name]} here" for name in changed[:3])
        raise InputError(
            f"{out} holds a different run: {differences}. {_OTHER_OUT}, or repeat its options to resume it."
        )
    for name in _changed_fingerprints(saved, config):
        if not (is_older and name in _OF_THE_SPLIT):
            raise InputError(f"{out} holds a different run: the {name} changed since it began. {_OTHER_OUT}.")


@parallel.once
def was_split_otherwise(out: Path, config: RunConfig) -> bool:
    """Whether the run in `out`, which passes `check_folder`, began with an earlier release's split of its data."""
    return holds_run(out) and bool(_changed_fingerprints(read_config(out / CONFIG), config))


def _changed_fingerprints(saved: Mapping[str, Any], config: RunConfig) -> list[str]:
    def differs(then: Any, now: Any) -> bool:
        if isinstance(then, float) and isinstance(now, float):
            return not math.isclose(then, now, rel_tol=1e-5)  # another processor may add it up in another order
        return bool(then != now)

    free = (*config.adjustable, *config.unspent)
    now, then = strict(config.fingerprints), saved["fingerprints"]
    return [name for name in now if name in then and name not in free and differs(then[name], now[name])]


def _is_harmless(config: RunConfig, name: str, then: Any, now: Any) -> bool:
    if then == now or name in (*config.adjustable, *config.unspent):
        return True
    if None in (then, now):
        return False
    if name in config.movable:
        then, now = (x if isinstance(x, list) else [x] for x in (then, now))
        return len(then) == len(now) and all(
            old == new or _is_there(str(new)) for old, new in zip(then, now, strict=True)
        )
    return name in config.extensible and now > then


def _is_there(source: str) -> bool:
    """A mixture's weight may follow the path, after a colon."""
    return any(path and (glob.glob(path) or Path(path).exists()) for path in (source, source.rpartition(":")[0]))  # noqa: PTH207


@parallel.once
def first_options(out: str | Path) -> dict[str, Any]:
    """The options that the run in `out` began with; none if there is no run."""
    if not holds_run(Path(out)):
        return {}
    saved = read_config(Path(out, CONFIG))
    options = dict(saved["options"])
    for change in reversed(saved.get("earlier", ())):
        options |= change["options"]
    return {name: value for name, value in options.items() if name not in saved.get("added", ())}


@parallel.once
def write_config(out: Path, config: RunConfig, step: int) -> None:
    machine = {"threads": torch.get_num_threads(), "matmul": matmul_kernel(), "torch": str(torch.__version__)}
    machine |= {"ranks": parallel.size()} if parallel.size() > 1 else {}
    before = read_json(out / CONFIG) if (out / CONFIG).exists() else {"machine": machine, "fingerprints": {}}
    if before["machine"] != machine:
        log.warning(f"This run began with {before['machine']} and goes on with {machine}, so its last bits differ.")
    versions = {"functrain": __version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("torch", "transformers")}
    fingerprints = {**before["fingerprints"], **config.fingerprints}
    recorded: dict[str, Any] = {
        "options": config.options,
        "derived": sorted(config.derived),
        "seals": {name: _seal(value) for name, value in config.options.items()},
        "fingerprints": fingerprints,
    }
    now, then = strict(config.options), before.get("options", {})
    if changed := {name: value for name, value in then.items() if now.get(name, value) != value}:
        recorded["earlier"] = [*before.get("earlier", ()), {"until_step": step, "options": changed}]
    elif "earlier" in before:
        recorded["earlier"] = before["earlier"]
    if then and (added := {*before.get("added", ()), *(now.keys() - then.keys())}):
        recorded["added"] = sorted(added)
    write_json(
        out / CONFIG,
        {"format": FORMAT, "command": config.command, **recorded, "versions": versions, "machine": machine},
    )
