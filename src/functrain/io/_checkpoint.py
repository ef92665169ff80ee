"""Checkpoints: a whole state, the cursor, and all that an export needs, behind a manifest that is written last."""

import hashlib
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from functrain import parallel
from functrain._files import is_taken, read_json, replacing, require_format, strict, write_files, write_json
from functrain.errors import InputError
from functrain.io._described import described, model_from_json
from functrain.io._load import companions
from functrain.io._structure import describe, leaf_names, rebuild
from functrain.io._tensors import STATE, read_state, write_state
from functrain.models import Model, ModuleLM
from functrain.models._bundle import Bundle
from functrain.text._tokenizer import tokenizer_in
from functrain.train import Cursor, TrainState
from functrain.tree import Params

log = logging.getLogger("functrain")

FORMAT = 2
MANIFEST = "manifest.json"


class Checkpoint(NamedTuple):
    """What `load_checkpoint` returns."""

    state: TrainState
    cursor: Cursor
    bundle: Bundle | None
    """The model at this state, ready for `save`; None if the checkpoint was saved without one."""
    totals: dict[str, Any]
    """What the run had added up so far, such as `tokens`."""
    folder: Path

    @property
    def model(self) -> Model | ModuleLM | None:
        return self.bundle.model if self.bundle else None


class DamagedError(InputError):
    """A checkpoint whose files are not those that its manifest lists."""


def save_checkpoint(
    folder: str | Path,
    state: TrainState,
    cursor: Cursor = None,
    *,
    bundle: Bundle | None = None,
    totals: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint, whole or not at all. `bundle` gives the model's config, tokenizer and other files.

    `totals` is any JSON to keep with it.
    """
    folder, tensors = Path(folder), Params()
    _require_room(folder)
    model = described(bundle) if bundle else {}
    manifest: dict[str, Any] = {"format": model.pop("format", 1), "step": int(state.step), "cursor": cursor}
    manifest |= {"totals": totals or {}, "model": model or None, "state": describe(state, tensors)}
    with replacing(folder) as scratch:
        write_state(scratch, tensors)
        if bundle:
            files = {**bundle.files, **(bundle.tokenizer.files if bundle.tokenizer else {})}
            parallel.once(write_files)(scratch / "files", files)
        manifest["files"] = _digests(scratch, _files_of_all(scratch))
        parallel.once(write_json)(scratch / MANIFEST, manifest | {"sha256": _seal(manifest)})


@parallel.once
def _require_room(folder: Path) -> None:
    # Other programs write a manifest.json too.
    if is_taken(folder) and not {"format", "state", "sha256"} <= (_readable_manifest(folder) or {}).keys():
        raise InputError(f"{folder} exists and is not a checkpoint. Name a new folder.")


def load_checkpoint(
    path: str | Path,
    *,
    device: torch.device | str = "cpu",
    shard: bool = False,
    model_only: bool = False,
    paged: bool = False,
    model: Model | None = None,
) -> Checkpoint:
    """The checkpoint at `path`, or the newest whole one of that run folder, saved by any number of ranks.

    With `shard`, each rank reads only its rows. `model_only` leaves `opt` and `probes` empty, and gives the `averaged`
    weights. `load` explains `paged`. A checkpoint holds no code, so if its `model` is one of your own, give that again.
    It gets its overlays back. Without it the result has the state, and no bundle.
    """
    path = Path(path)
    if not path.is_dir():
        raise InputError(f"There is no folder {path}.")
    if (path / MANIFEST).exists() or (path / STATE).exists() or any(path.glob("shard-*.safetensors")):
        folder, manifest = path, _checked_manifest(path)
    elif found := newest_whole(path if path.name == "checkpoints" else path / "checkpoints"):
        folder, manifest = found.folder, found.manifest
    else:
        raise InputError(f"{path} is not a checkpoint, and holds no whole one.")
    averaging = any("to_average" in name.split("/") for name in leaf_names(manifest["state"]))
    without = ("probes", *["opt"] * (not averaging)) if model_only else ()
    state = stored_state(folder, manifest, device, shard, without, paged)
    state = state.averaged()._replace(opt={}) if model_only else state
    bundle = _bundle(manifest["model"], folder / "files", model, state) if manifest["model"] else None
    return Checkpoint(state, manifest["cursor"], bundle, manifest["totals"], folder)


class Place(NamedTuple):
    """Where a checkpoint stands in its run. Stage 0 is a run without stages."""

    stage: int
    step: int

    @property
    def name(self) -> str:
        return f"stage-{self.stage}-" * (self.stage > 0) + f"step-{self.step:06d}"


class Whole(NamedTuple):
    """A checkpoint that has passed its hashes."""

    place: Place
    folder: Path
    manifest: dict[str, Any]


def saved_places(checkpoints: Path) -> dict[Place, Path]:
    """The checkpoints of a run, the oldest first."""
    names = (re.fullmatch(r"(?:stage-(\d+)-)?step-(\d+)", folder.name) for folder in checkpoints.glob("*step-*"))
    return dict(sorted((Place(int(name[1] or 0), int(name[2])), checkpoints / name[0]) for name in names if name))


def newest_whole(checkpoints: Path) -> Whole | None:
    for place, folder in reversed(parallel.once(saved_places)(checkpoints).items()):
        try:
            return Whole(place, folder, _checked_manifest(folder))
        except DamagedError as error:
            log.warning(f"{error} Passing over it.")
    return None


def _files_of_all(folder: Path) -> list[str]:
    """What the ranks wrote. Raises unless each of them sees all of it."""
    own = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    names = sorted({name for found in parallel.from_each(own) for name in found})
    # By name, since a network disk's listing may lag behind another node's writes.
    for rank, unseen in enumerate(parallel.from_each([name for name in names if not (folder / name).is_file()])):
        if unseen:
            raise InputError(f"Rank {rank} cannot see {unseen[0]} in {folder.parent}. Use a disk that every node sees.")
    return names


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    """Each file's SHA-256, or None if it is missing. The ranks share the reading."""

    def digest(file: Path) -> str | None:
        if not file.is_file():
            return None
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    own = {name: digest(folder / name) for name in list(names)[parallel.rank() :: parallel.size()]}
    return dict(sorted(item for found in parallel.from_each(own) for item in found.items()))


def _seal(manifest: Mapping[str, Any]) -> str:
    """The manifest holds the cursor and the state's structure, so it has a hash too."""
    return hashlib.sha256(json.dumps(strict(manifest), sort_keys=True).encode()).hexdigest()


def _readable_manifest(folder: Path) -> dict[str, Any] | None:
    """None if it is missing or is no JSON. A disk that fails to read it says nothing of the checkpoint, and raises."""
    try:
        return read_json(folder / MANIFEST)
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError | NotADirectoryError):
            raise
        return None


def _checked_manifest(folder: Path) -> dict[str, Any]:
    if (manifest := parallel.once(_readable_manifest)(folder)) is None:
        raise DamagedError(f"The checkpoint {folder} is damaged: its manifest is missing or cut short.")
    if isinstance(manifest.get("format"), int):
        require_format(folder / MANIFEST, manifest, FORMAT)
    if manifest.pop("sha256", None) != _seal(manifest):
        raise DamagedError(f"The checkpoint {folder} is damaged: its manifest was changed.")
    for name, digest in _digests(folder, manifest["files"]).items():
        # No crash loses a whole shard. It is on another node's disk, or was not copied, so it can still be fetched.
        if digest is None and name.startswith("shard-"):
            raise InputError(
                f"The checkpoint {folder} lacks its shard {name}. Put it back, on a disk that every node sees, or "
                "delete that checkpoint to resume from the one before."
            )
        if digest != manifest["files"][name]:
            raise DamagedError(f"The checkpoint {folder} is damaged: {name} is missing, cut short or changed.")
    return manifest


def stored_state(
    folder: Path,
    manifest: Mapping[str, Any],
    device: torch.device | str,
    shard: bool,
    without: Collection[str] = (),
    paged: bool = False,
) -> TrainState:
    empty = describe({}, {})
    fields = [[field, empty if field in without else found] for field, found in manifest["state"]["items"]]
    structure = manifest["state"] | {"items": fields}
    state: TrainState = rebuild(structure, read_state(folder, leaf_names(structure), device, shard, paged))
    return state


def _bundle(saved: Mapping[str, Any], files: Path, given: Model | None, state: TrainState) -> Bundle | None:
    model = model_from_json(saved, given)
    if model is None:
        return None
    bundle = Bundle(model, {}, saved["config"], frozen=tuple(saved["frozen"]), stored_dtype=saved["stored_dtype"])
    if files.is_dir():
        bundle = replace(bundle, tokenizer=tokenizer_in(files), files=companions(files))
    return bundle.at(state)
