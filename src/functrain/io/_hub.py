"""Finding a model's files, on disk or on the Hub."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from functrain import models
from functrain._files import read_json
from functrain.errors import InputError, first_line
from functrain.io._sharing import ADAPTER_CONFIG as ADAPTER_CONFIG
from functrain.io._sharing import BESIDE_WEIGHTS, SMALL_FILES

RUN_GGUF = "model.gguf"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LAYOUTS = ("model.safetensors", "pytorch_model.bin")


@contextmanager
def quiet_downloads() -> Iterator[None]:
    """No bar for the small files, most of which are in the cache already."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    was_quiet = are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if not was_quiet:
            enable_progress_bars()


def find_folder(name: str | Path, what: str, built_in: Collection[str], revision: str | None = None) -> Path:
    """The folder itself, or the Hub repository's, with the small files that we read fetched."""
    path = Path(name).expanduser()
    if path.is_dir() and str(name):
        refuse_revision(name, revision)
        return path
    if path.is_file():
        raise InputError(f"{name} is a file. A {what} is a folder; name the one that holds it.")
    missing = f"There is no {what} {str(name)!r}: it is not a folder, nor built in ({', '.join(built_in)})"
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(missing + ".")
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        with quiet_downloads():
            snapshot = Path(snapshot_download(name, revision=revision, allow_patterns=list(SMALL_FILES)))
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its terms on the Hub, and then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no `revision` called {revision!r}.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(f"{missing}, and the Hub has none. A private one needs `hf auth login`.") from error
    except Exception as error:
        # transformers caches only what it needs, and that is enough.
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if offline and isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent
        raise InputError(f"{missing}, and the Hub does not give it ({first_line(error)[:120]}).") from error
    if not snapshot.is_dir():
        raise InputError(f"{name} on the Hub holds no {what} in transformers' format.")
    return snapshot


def refuse_revision(name: object, revision: str | None) -> None:
    if revision:
        raise InputError(f"`revision` is for what is on the Hub, and {name} is not. Leave it out.")


def commit_of(repository: str, revision: str | None = None, *, dataset: bool = False) -> str | None:
    """The commit that a Hub model or data set has at `revision`; None if it is local, or the Hub does not tell.

    `dataset` says that `repository` is a data set.
    """
    from huggingface_hub import HfApi

    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*|\w[\w-]*", repository) and repository not in models.SIZES
    if Path(repository).expanduser().exists() or not named:
        return None
    with suppress(Exception):  # reading it will name the cause
        if dataset:
            return HfApi().dataset_info(repository, revision=revision).sha
        return find_folder(repository, "model", (), revision).name
    return None


def gguf_file(model: str | Path) -> Path | None:
    """The file that `model` names, or that is the result of the run that it names."""
    path = Path(model).expanduser()
    if all((path / name).is_file() for name in ("metrics.jsonl", RUN_GGUF)) and not (path / "model").exists():
        return path / RUN_GGUF
    return path if path.suffix.lower() == ".gguf" and not path.is_dir() else None


def weight_files(name: str | Path, folder: Path) -> list[Path]:
    """The files that hold the weights, fetched now if the model is on the Hub."""
    on_hub = not Path(name).expanduser().is_dir()
    for layout in _LAYOUTS:
        single, index = folder / layout, folder / f"{layout}.index.json"
        if on_hub and not (single.exists() or index.exists()):
            _fetch(str(name), folder, [single.name, index.name, *BESIDE_WEIGHTS])
        if single.exists():
            return [single]
        if index.exists():
            shards = _shards(index)
            if on_hub and not all(map(Path.exists, shards)):
                _fetch(str(name), folder, [*(shard.name for shard in shards), *BESIDE_WEIGHTS])
            return shards
    raise InputError(
        f"{name} holds no weights: there is no model.safetensors, no index of shards, no pytorch_model.bin."
    )


def adapter_file(name: str | Path, folder: Path) -> Path | None:
    """The weights of the PEFT adapter that the model's folder holds, fetched now if it is on the Hub."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    for file in ADAPTER_WEIGHTS:
        if not (Path(name).expanduser().is_dir() or (folder / file).exists()):
            _fetch(str(name), folder, [file])
        if (folder / file).is_file():
            return folder / file
    if (folder / "config.json").exists():  # a merged model may have carried the file along
        return None
    raise InputError(f"{name} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}.")


def _shards(index: Path) -> list[Path]:
    places = read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{index} is damaged: its weight_map must give each weight the name of a file beside it.")
    return [index.parent / name for name in sorted(set(names))]


def _fetch(repository: str, snapshot: Path, names: list[str]) -> None:
    """At the commit that the snapshot's folder is named after."""
    from huggingface_hub import errors, snapshot_download

    try:
        snapshot_download(repository, revision=snapshot.name, allow_patterns=[glob.escape(name) for name in names])
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its terms on the Hub, and then run `hf auth login`."
        ) from error
    except Exception as error:
        raise InputError(f"Cannot download the weights of {repository}: {first_line(error)}.") from error
