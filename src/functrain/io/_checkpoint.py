"""A checkpoint holds a training state, the data cursor, and all that an export needs.

Its manifest lists the files with their hashes, and is written last.
"""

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
from functrain._runtime.paged import paged_file
from functrain.errors import InputError
from functrain.io._architecture import Architecture, require_declared_leaves
from functrain.io._described import FORMAT, described, described_by_config, model_from_json
from functrain.io._load import companions
from functrain.io._stock_names import converted, has_stock_names, leaves_by_key
from functrain.io._structure import describe, leaf_names, rebuild
from functrain.io._tensors import STATE, read_state, write_state, write_tensors
from functrain.models import Model
from functrain.models._bundle import Bundle, placer
from functrain.text._tokenizer import tokenizer_in
from functrain.train import Cursor, TrainState
from functrain.tree import Params

log = logging.getLogger("functrain")

MANIFEST = "manifest.json"
_CARRIED = "carried.safetensors"


class Checkpoint(NamedTuple):
    """`load_checkpoint` returns this."""

    state: TrainState
    cursor: Cursor
    bundle: Bundle | None
    """This is the model at this state, ready for `save`. It is None if the checkpoint was saved without one."""
    totals: dict[str, Any]
    """These are the run's running totals when it saved, such as `tokens`."""
    folder: Path

    @property
    def model(self) -> Model | None:
        return self.bundle.model if self.bundle else None


class DamagedError(InputError):
    """A checkpoint's files are not those that its manifest lists."""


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
    folder = Path(folder)
    _require_room(folder)
    model = described(bundle) if bundle else {}
    tensors: Params = {}
    structure = describe(state, tensors)  # which also collects the tensors
    manifest: dict[str, Any] = {
        "format": model.pop("format", 1),
        "step": int(state.step),
        "cursor": cursor,
        "totals": totals or {},
        "model": model or None,
        "state": structure,
    }
    with replacing(folder) as scratch:
        write_state(scratch, tensors)
        if bundle:
            files = {**bundle.files, **(bundle.tokenizer.files if bundle.tokenizer else {})}
            parallel.once(write_files)(scratch / "files", files)
        if bundle and bundle.carried:
            write_tensors(scratch / _CARRIED, bundle.carried)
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
    model: Architecture | None = None,
) -> Checkpoint:
    """Return the checkpoint at `path`, or the newest whole one of that run folder. Any number of ranks can read it.

    With `shard`, each rank reads only its rows. `model_only` leaves `opt` and `probes` empty, and gives the `averaged`
    weights. `paged` is as in `load`. A checkpoint holds no code, so if its model has code of yours, pass that
    model or its class as `model`. The saved overlays are then put back on it. If you leave such a model out, the result
    has the state but no bundle.
    """
    path = Path(path)
    if not path.is_dir():
        raise InputError(f"There is no folder {path}.")
    if (path / MANIFEST).exists() or (path / STATE).exists() or any(path.glob("shard-*.safetensors")):
        folder = path
        manifest = _checked_manifest(path)
    elif newest := newest_whole(path if path.name == "checkpoints" else path / "checkpoints"):
        folder = newest.folder
        manifest = newest.manifest
    else:
        raise InputError(f"{path} is not a checkpoint, and holds no whole one.")
    if model_only:
        # An optimizer that averages the weights has that average in its state.
        averages = any("to_average" in name.split("/") for name in leaf_names(manifest["state"]))
        unread = ["probes"] if averages else ["probes", "opt"]
        state = stored_state(folder, manifest, device, shard, unread, paged).averaged()._replace(opt={})
    else:
        state = stored_state(folder, manifest, device, shard, paged=paged)
    bundle = _bundle(manifest, folder, model, state) if manifest["model"] else None
    return Checkpoint(state, manifest["cursor"], bundle, manifest["totals"], folder)


class Place(NamedTuple):
    """This says where a checkpoint stands in its run. Stage 0 is a run without stages."""

    stage: int
    step: int

    @property
    def name(self) -> str:
        step = f"step-{self.step:06d}"
        return f"stage-{self.stage}-{step}" if self.stage > 0 else step


class Whole(NamedTuple):
    """This is a checkpoint whose files match the hashes in its manifest."""

    place: Place
    folder: Path
    manifest: dict[str, Any]


def saved_places(checkpoints: Path) -> dict[Place, Path]:
    """Return the checkpoints of a run, the oldest first."""
    places = []
    for folder in checkpoints.glob("*step-*"):
        if match := re.fullmatch(r"(?:stage-(\d+)-)?step-(\d+)", folder.name):
            places.append((Place(stage=int(match[1] or 0), step=int(match[2])), folder))
    return dict(sorted(places))


def newest_whole(checkpoints: Path) -> Whole | None:
    for place, folder in reversed(parallel.once(saved_places)(checkpoints).items()):
        try:
            return Whole(place, folder, _checked_manifest(folder))
        except DamagedError as error:
            log.warning(f"{error} Passing over it.")
    return None


def _files_of_all(folder: Path) -> list[str]:
    """Return the files that the ranks wrote, and raise unless each rank sees them all."""
    listed = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    names = sorted({name for of_rank in parallel.from_each(listed) for name in of_rank})
    # Each is looked up by name, since a network disk's listing may lag behind another node's writes.
    for rank, unseen in enumerate(parallel.from_each([name for name in names if not (folder / name).is_file()])):
        if unseen:
            raise InputError(f"Rank {rank} cannot see {unseen[0]} in {folder.parent}. Use a disk that every node sees.")
    return names


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    """Return each file's SHA-256, or None if it is missing. The ranks share the reading."""

    def digest(file: Path) -> str | None:
        if not file.is_file():
            return None
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    digests = {name: digest(folder / name) for name in list(names)[parallel.rank() :: parallel.size()]}
    return dict(sorted(item for of_rank in parallel.from_each(digests) for item in of_rank.items()))


def _seal(manifest: Mapping[str, Any]) -> str:
    """Return the hash of the manifest itself, which protects the cursor and the state's structure."""
    return hashlib.sha256(json.dumps(strict(manifest), sort_keys=True).encode()).hexdigest()


def _readable_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest, or None if it is missing or is not JSON.

    Any other I/O error is raised, since a failing disk does not mean that the checkpoint is damaged.
    """
    try:
        return read_json(folder / MANIFEST)
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError | NotADirectoryError):
            raise
        return None


def _checked_manifest(folder: Path) -> dict[str, Any]:
    manifest = parallel.once(_readable_manifest)(folder)
    if manifest is None:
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
    """Read a checkpoint's state. The fields in `without` are left empty."""
    empty = describe({}, {})
    fields = [[field, empty if field in without else structure] for field, structure in manifest["state"]["items"]]
    structure = manifest["state"] | {"items": fields}
    names = leaf_names(structure)
    if has_stock_names(manifest):
        as_stored = rebuild(structure, read_state(folder, names, "cpu", shard=False))
        state: TrainState = placer(device, shard)(converted(described_by_config(manifest["model"]), as_stored))
    else:
        state = rebuild(structure, read_state(folder, names, device, shard, paged))
    return state


def _bundle(manifest: Mapping[str, Any], folder: Path, given: Architecture | None, state: TrainState) -> Bundle | None:
    saved = manifest["model"]
    model = model_from_json(saved, given, f"The checkpoint {folder}")
    if model is None:
        return None
    if "architecture" in saved:
        require_declared_leaves(model, state.params, f"The checkpoint {folder}")
    frozen = tuple(saved["frozen"])
    carried = paged_file(folder / _CARRIED) if _CARRIED in manifest["files"] else {}
    if has_stock_names(manifest):
        leaves_of = leaves_by_key(model)
        frozen = tuple(leaf for key in frozen for leaf in leaves_of.get(key, ()))
        carried = _params_without_leaves(folder, manifest, leaves_of)

    bundle = Bundle(
        model, state.params, saved["config"], frozen=frozen, stored_dtype=saved["stored_dtype"], carried=carried
    )
    if (folder / "files").is_dir():
        bundle = replace(bundle, tokenizer=tokenizer_in(folder / "files"), files=companions(folder / "files"))
    return bundle.at(state)


def _params_without_leaves(folder: Path, manifest: Mapping[str, Any], with_leaves: Collection[str]) -> Params:
    """Read the params that an earlier release kept for parts of the model that never run, such as a vision tower."""
    keys = {name: name.removeprefix("params/") for name in leaf_names(manifest["state"]) if name.startswith("params/")}
    unused = [name for name, key in keys.items() if key not in with_leaves]
    return (
        {keys[name]: tensor for name, tensor in read_state(folder, unused, "cpu", shard=False).items()}
        if unused
        else {}
    )
