"""The options that a command takes from a run's config.json."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import functrain as ft
from functrain import InputError

_BEFORE_THE_OPTION = {"repair": False, "keep_best": False, "train_template_rows": False, "allow_dequantized": True}
"""These values reproduce the behaviour of a run that began before the options existed. The checkpoints of such a run
fit no other values."""


_NEVER_INHERITED = ("config", "preset", "stop_at", "dry_run", "push_to_hub", "mode", "ranks", "commit", "data_commit")
"""These options apply to one invocation, so `--config` does not copy them. For example, a variant of a run must not
push over the original run's Hub repository."""


def implied_by_run(out: Path, command: str, types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the implied values of the options that did not exist yet when the run in `out` began."""
    file = out / "config.json"
    try:
        saved = ft.run.read_config(file) if file.is_file() else None
    except (InputError, OSError):  # The folder holds no run. The command reports that later.
        saved = None
    if not saved or saved["command"] != command:
        return {}
    began_with = saved["options"].keys() - set(saved.get("added", ()))
    return {name: value for name, value in _BEFORE_THE_OPTION.items() if name in types and name not in began_with}


def saved_options(path: Path, command: str, types: Mapping[str, Any], words: Sequence[str]) -> dict[str, Any]:
    """Return the options of `--config path`. `types` has the command's options, and `words` its other flags."""
    file = path / "config.json" if path.is_dir() else path
    saved = ft.run.read_config(file)
    if saved.get("command") != command:
        owner = f"functrain {saved['command']}" if saved.get("command") else "a script"
        raise InputError(f"{file} belongs to {owner}.")
    options = saved["options"]
    if unknown := options.keys() - types.keys():
        raise InputError(f"{file} has the option {min(unknown)!r}, which this command lacks.")
    for name in ("probes", "optimizer"):
        if ".py:" in str(options.get(name)) and f"--{name}" not in words:
            raise InputError(f"{file} names code to run, {options[name]}. If you trust it, repeat it after --{name}.")

    # What was derived is derived again, so that it follows a new --steps.
    derived = set(saved.get("derived", ())) - set(ft.run.edited_options(saved))
    dropped = derived.union(_NEVER_INHERITED)
    for name, value in options.items():
        if name not in dropped and not _fits(value, types[name]):
            raise InputError(f"{file} has {name} = {json.dumps(value)[:80]}, which that option cannot be.")
    if file.with_name("metrics.jsonl").exists():  # the run may have moved
        options["out"] = str(file.parent)
    options = {name: value for name, value in _BEFORE_THE_OPTION.items() if name in types} | options
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in options.items()
        if name not in dropped
    }


def _fits(value: Any, hint: Any) -> bool:
    """Tell whether a value from JSON is of an option's type."""
    origin = get_origin(hint)
    inner = get_args(hint)
    if origin is Literal:
        return value in inner
    if origin is tuple:
        return isinstance(value, list) and all(_fits(each, inner[0]) for each in value)
    if origin is Annotated:
        return _fits(value, inner[0])
    if origin is not None:  # a union
        return any(_fits(value, member) for member in inner)
    return type(value) is hint or (hint is float and type(value) is int)
