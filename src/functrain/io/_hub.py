"""A model's files lie on disk or on the Hub. Of those on the Hub, only the ones that are read are fetched."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from functrain import models
from functrain._files import read_json
from functrain.errors import InputError
from functrain.io._sharing import ADAPTER_CONFIG as ADAPTER_CONFIG
from functrain.io._sharing import BESIDE_WEIGHTS, SMALL_FILES

RUN_GGUF = "model.gguf"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*|\w[\w-]*")


@contextmanager
def hub_errors(failure: str, advice: str = "") -> Iterator[None]:
    """Turn a Hub library's error into an `InputError`, with that library's message between `failure` and `advice`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # The cause is seldom on the first line, which has the status code.
        message = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(f"{failure}: {message}. {advice}".rstrip()) from error


def find_folder(name: str | Path, what: str, built_in: Collection[str], revision: str | None = None) -> Path:
    """Return the folder that `name` is, or else that of the Hub repository, with its small files fetched.

    `what` is the kind of thing that is sought, and `built_in` has the other names that one could have given.
    """
    path = Path(name).expanduser()
    if path.is_dir() and str(name):
        refuse_revision(name, revision)
        return path
    if path.is_file():
        raise InputError(f"{name} is a file. A {what} is a folder; name the one that holds it.")
    missing = f"There is no {what} {str(name)!r}: it is not a folder, nor built in ({', '.join(built_in)})"
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{missing}.")
    with hub_errors(f"{missing}, and the Hub does not give it"):
        snapshot = _fetch_small_files(name, revision)
    if not snapshot.is_dir():
        raise InputError(f"{name} on the Hub holds no {what} in transformers' format.")
    return snapshot


def _fetch_small_files(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():  # Most of these files are in the cache already.
            return Path(snapshot_download(repository, revision=revision, allow_patterns=list(SMALL_FILES)))
    except LocalEntryNotFoundError:
        # The Hub cannot be reached. transformers caches only the files that it needs, and those are enough.
        cached_config = try_to_load_from_cache(repository, "config.json", revision=revision)
        if isinstance(cached_config, str):
            return Path(cached_config).parent
        raise


def refuse_revision(name: object, revision: str | None) -> None:
    if revision:
        raise InputError(f"`revision` is for what is on the Hub, and {name} is not. Leave it out.")


def commit_of(repository: str, revision: str | None = None, *, dataset: bool = False) -> str | None:
    """Return the commit that a Hub model has at `revision`. It is None if that is local, or the Hub does not tell.

    `dataset` says that `repository` is a data set.
    """
    from huggingface_hub import HfApi

    is_local = Path(repository).expanduser().exists() or repository in models.SIZES
    if is_local or not _REPOSITORY.fullmatch(repository):
        return None
    try:
        if dataset:
            return HfApi().dataset_info(repository, revision=revision).sha
        return find_folder(repository, "model", (), revision).name
    except Exception:  # Reading the repository will name the cause.
        return None


def gguf_file(model: str | Path) -> Path | None:
    """Return the GGUF file that `model` names, or that is the result of the run that it names."""
    path = Path(model).expanduser()
    is_run = (path / "metrics.jsonl").is_file()
    if is_run and (path / RUN_GGUF).is_file() and not (path / "model").exists():
        return path / RUN_GGUF
    return path if path.suffix.lower() == ".gguf" and not path.is_dir() else None


def files_of_run(folder: Path) -> list[Path] | None:
    """Return the models that a run of several has written so far. It is None if `folder` holds no such run."""
    summary = folder / "summary.json"
    is_run = (folder / "metrics.jsonl").is_file() and summary.is_file()
    files = read_json(summary).get("files") if is_run else None
    if not isinstance(files, dict):
        return None
    names = [figures.get("file") for figures in files.values() if isinstance(figures, dict)]
    present = {entry.name for entry in folder.iterdir()}
    return [folder / name for name in names if isinstance(name, str) and name in present]


def refuse_several(folder: Path) -> None:
    """Raise if `folder` is a run with several models, where one is needed."""
    if files := files_of_run(folder):
        raise InputError(f"{folder} is a run with several models. Name one of them: {', '.join(map(str, files))}")


def is_on_hub(name: str | Path) -> bool:
    """Tell whether `find_folder` took the folder for this name from the Hub."""
    return not Path(name).expanduser().is_dir()


def weight_files(name: str | Path, folder: Path) -> list[Path]:
    """Return the files in `folder` that hold the weights. They are fetched now if the model is on the Hub."""
    for file in _MODEL_WEIGHTS:
        single = folder / file
        index = folder / f"{file}.index.json"
        if is_on_hub(name) and not (single.exists() or index.exists()):
            _fetch(str(name), folder, [single.name, index.name, *BESIDE_WEIGHTS])
        if single.exists():
            return [single]
        if index.exists():
            shards = _shards(index)
            if is_on_hub(name) and not all(map(Path.exists, shards)):
                _fetch(str(name), folder, [*(shard.name for shard in shards), *BESIDE_WEIGHTS])
            return shards
    raise InputError(
        f"{name} holds no weights: there is no model.safetensors, no index of shards, no pytorch_model.bin."
    )


def adapter_file(name: str | Path, folder: Path) -> Path | None:
    """Return the weights of the PEFT adapter in `folder`, if it has one. They are fetched now if it is on the Hub."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    for file in ADAPTER_WEIGHTS:
        if is_on_hub(name) and not (folder / file).exists():
            _fetch(str(name), folder, [file])
        if (folder / file).is_file():
            return folder / file
    if (folder / "config.json").exists():  # A merged model may have carried the adapter's config along.
        return None
    raise InputError(f"{name} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}.")


def _shards(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{index} is damaged: its weight_map must give each weight the name of a file beside it.")
    return [index.parent / name for name in sorted(set(names))]


def _fetch(repository: str, snapshot: Path, names: list[str]) -> None:
    """Fetch these files into the snapshot, whose folder is named after its commit."""
    from huggingface_hub import snapshot_download

    with hub_errors(f"Cannot download the weights of {repository}"):
        snapshot_download(repository, revision=snapshot.name, allow_patterns=[glob.escape(name) for name in names])
