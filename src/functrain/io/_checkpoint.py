"""Checkpoints: a whole state, the cursor, and all that an export needs, behind a manifest that is written last."""

import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file

from functrain import models, quant
from functrain.errors import InputError
from functrain.io import _wrapped
from functrain.io._bundle import Bundle
from functrain.io._files import read_json, replacing, require_format, write_files, write_json
from functrain.io._load import companions
from functrain.io._structure import describe, rebuild
from functrain.io._tokenizer import tokenizer_in
from functrain.models import Decoder, ModuleLM
from functrain.models._families import FAMILIES, stock_config
from functrain.train import Cursor, TrainState
from functrain.tree import Params

log = logging.getLogger("functrain")

FORMAT = 1
MANIFEST = "manifest.json"


class Checkpoint(NamedTuple):
    state: TrainState
    cursor: Cursor
    bundle: Bundle | None
    """The model at this state, ready for `save`; None if the checkpoint was saved without one."""
    totals: dict[str, Any]
    """What the run had added up so far, such as `tokens`."""
    folder: Path

    @property
    def model(self) -> Decoder | ModuleLM | None:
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
    """Write a checkpoint, whole or not at all. `bundle` gives the model's config, tokenizer and other files."""
    folder, tensors = Path(folder), Params()
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not a checkpoint. Name a new folder.")
    manifest: dict[str, Any] = {"format": FORMAT, "step": int(state.step), "cursor": cursor, "totals": totals or {}}
    manifest |= {"model": None, "state": describe(state, tensors)}
    with replacing(folder) as scratch:
        save_file(
            {name: leaf.detach().cpu().contiguous() for name, leaf in tensors.items()}, scratch / "state.safetensors"
        )
        if bundle:
            config = stock_config(bundle.model, bundle.config) if isinstance(bundle.model, Decoder) else bundle.config
            manifest["model"] = {"config": config, "stored_dtype": bundle.stored_dtype, "frozen": bundle.frozen}
            if format := quant.format_of(bundle.model):
                manifest["model"]["quantization"] = asdict(format)
            (scratch / "files").mkdir()
            write_files(scratch / "files", {**bundle.files, **(bundle.tokenizer.files if bundle.tokenizer else {})})
        written = sorted(file for file in scratch.rglob("*") if file.is_file())
        manifest["files"] = {file.relative_to(scratch).as_posix(): _digest(file) for file in written}
        write_json(scratch / MANIFEST, manifest)


def load_checkpoint(path: str | Path) -> Checkpoint:
    """A checkpoint folder, or the newest whole checkpoint of a run folder, on the CPU."""
    path = Path(path)
    if (path / MANIFEST).exists() or (path / "state.safetensors").exists():
        return read(path, _checked_manifest(path))
    if not path.is_dir():
        raise InputError(f"There is no folder {path}.")
    if found := newest_whole(path if path.name == "checkpoints" else path / "checkpoints"):
        return read(found.folder, found.manifest)
    raise InputError(f"{path} is not a checkpoint, and holds no whole one.")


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
    for place, folder in reversed(saved_places(checkpoints).items()):
        try:
            return Whole(place, folder, _checked_manifest(folder))
        except DamagedError as error:
            log.warning(f"{error} Passing over it.")
    return None


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _checked_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json(folder / MANIFEST)
    except InputError:
        raise DamagedError(f"The checkpoint {folder} is damaged: its manifest is missing or cut short.") from None
    require_format(folder / MANIFEST, manifest, FORMAT)
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file() or _digest(folder / name) != digest:
            raise DamagedError(f"The checkpoint {folder} is damaged: {name} is missing, cut short or changed.")
    return manifest


def read(folder: Path, manifest: Mapping[str, Any], *, with_model: bool = True) -> Checkpoint:
    # Copies, since a tensor mapped from the file may be aligned another way, and that changes a matmul's last bits.
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "state.safetensors").items()}
    state = rebuild(manifest["state"], tensors)
    bundle = _bundle(manifest["model"], folder / "files").at(state) if manifest["model"] and with_model else None
    return Checkpoint(state, manifest["cursor"], bundle, manifest["totals"], folder)


def _bundle(saved: Mapping[str, Any], files: Path) -> Bundle:
    config = saved["config"]
    model = models.decoder(config) if config["model_type"] in FAMILIES else _wrapped.shapes(config).model
    if isinstance(model, Decoder) and "quantization" in saved:
        model = replace(model, linear=quant.Format(**saved["quantization"]))
    bundle = Bundle(model, {}, config, frozen=tuple(saved["frozen"]), stored_dtype=saved["stored_dtype"])
    return replace(bundle, tokenizer=tokenizer_in(files), files=companions(files)) if files.is_dir() else bundle
