"""Finding a model's files, on disk or on the Hub, and putting them there."""

import glob
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from functrain import models
from functrain.errors import InputError, first_line
from functrain.io._files import read_json

_WEIGHT_SUFFIXES = "safetensors bin pt pth ckpt h5 msgpack onnx onnx_data gguf ot tflite npz mlmodel index.json"
_BESIDE_WEIGHTS = ["functrain.masks", "functrain.steps"]
_WEIGHTS = [f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()] + _BESIDE_WEIGHTS
RUN_GGUF = "model.gguf"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
LICENCES = ("LICEN[CS]E*", "NOTICE*")
_LAYOUTS = (("model.safetensors", "model*.safetensors*"), ("pytorch_model.bin", "pytorch_model*.bin*"))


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
    """The folder itself, or the Hub repository's, with all but its weights fetched."""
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
            unwanted = [*_WEIGHTS, "onnx/*", "coreml/*", "original/*"]
            return Path(snapshot_download(name, revision=revision, ignore_patterns=unwanted))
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


def small_files(folder: Path, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """Those `wanted` of the files at the top of a model folder, but no weights."""
    files = {
        x.relative_to(folder).as_posix(): x for x in (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    }
    return {
        name: file.read_bytes()
        for name, file in sorted(files.items())
        if file.is_file() and file.name[0] != "." and not any(fnmatch(file.name, p) for p in _WEIGHTS) and wanted(name)
    }


def gguf_file(model: str | Path) -> Path | None:
    """The file that `model` names, or that is the result of the run that it names."""
    path = Path(model).expanduser()
    if all((path / name).is_file() for name in ("metrics.jsonl", RUN_GGUF)) and not (path / "model").exists():
        return path / RUN_GGUF
    return path if path.suffix.lower() == ".gguf" and not path.is_dir() else None


def weight_files(name: str | Path, folder: Path) -> list[Path]:
    """The files that hold the weights, fetched now if the model is on the Hub."""
    on_hub = not Path(name).expanduser().is_dir()
    for single, pattern in _LAYOUTS:
        index = folder / f"{single}.index.json"
        whole = (folder / single).exists() or (index.exists() and all(map(Path.exists, _shards(index))))
        if on_hub and not whole:
            _fetch(str(name), folder, [pattern, *_BESIDE_WEIGHTS])
        if (folder / single).exists():
            return [folder / single]
        if index.exists():
            return _shards(index)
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


def _fetch(repository: str, snapshot: Path, patterns: list[str]) -> None:
    """At the commit that the snapshot's folder is named after."""
    from huggingface_hub import errors, snapshot_download

    try:
        snapshot_download(repository, revision=snapshot.name, allow_patterns=patterns)
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its terms on the Hub, and then run `hf auth login`."
        ) from error
    except Exception as error:
        raise InputError(f"Cannot download the weights of {repository}: {first_line(error)}.") from error


def check_push(repository: str) -> None:
    """Raise if a `push` to `repository` is bound to fail, so that a run finds out early. It changes nothing there."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repository)
    except ValueError:
        raise InputError(f"{repository!r} is not a Hub repository's name, which has the form owner/name.") from None
    if not get_token():
        raise InputError("Pushing to the Hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    try:
        token = HfApi().whoami().get("auth", {}).get("accessToken", {})
    except Exception as error:
        raise InputError(f"The Hub does not accept the token: {first_line(error)}.") from error
    scopes = token.get("fineGrained", {}).get("scoped", ())
    writes = any("repo.write" in scope.get("permissions", ()) for scope in scopes)
    if token.get("role") == "read" or (token.get("role") == "fineGrained" and not writes):
        raise InputError("The Hub token may only read, so it cannot push. Run `hf auth login` with one that may write.")


def push(folder: str | Path, repository: str) -> str:
    """Upload a model folder, or a GGUF file, and return the address. A new repository is private."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        url = api.create_repo(repository, private=True, exist_ok=True)
        if (file := Path(folder)).is_file():  # only in a run's folder are its neighbours known to be its own
            names = [
                glob.escape(file.name),
                *["Modelfile", "README.md", *LICENCES] * file.with_name("metrics.jsonl").exists(),
            ]
            api.upload_folder(repo_id=url.repo_id, folder_path=file.parent, allow_patterns=names)
        else:  # weights left from an earlier push in another layout would be loaded in place of these
            stale = ["model*.safetensors*", "functrain.*"]
            api.upload_folder(repo_id=url.repo_id, folder_path=folder, delete_patterns=stale)
    except Exception as error:
        raise InputError(
            f"Cannot push to {repository}: {first_line(error)}. The model is safe in {folder}; "
            "the same command tries again."
        ) from error
    return str(url)
