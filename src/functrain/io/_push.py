"""A model is uploaded to the Hub. Only the model's own files go, whatever else lies beside them."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functrain._files import read_json
from functrain.errors import InputError
from functrain.io._card import Card, is_hub_id, upgraded
from functrain.io._hub import files_of_run, hub_errors
from functrain.io._sharing import (
    ADAPTER_CONFIG,
    BESIDE_WEIGHTS,
    CARD,
    GENERATION_CONFIG,
    LICENCES,
    SIDE_FILE,
    is_model_file,
    is_weight_file,
    json_without_paths,
)
from functrain.text._tokenizer import tokenizer_in

log = logging.getLogger("functrain")

_BESIDE_A_GGUF = ("Modelfile", CARD, *LICENCES)


def check_push(repository: str) -> None:
    """Raise if a `push` to `repository` is bound to fail, so that a run finds out early. It changes nothing there."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    with hub_errors(f"{repository!r} is not a Hub repository's name, which has the form owner/name"):
        validate_repo_id(repository)
    if not get_token():
        raise InputError("Pushing to the Hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    with hub_errors("The Hub does not accept the token"):
        token = HfApi().whoami().get("auth", {}).get("accessToken", {})
    if _may_only_read(token):
        raise InputError("The Hub token may only read, so it cannot push. Run `hf auth login` with one that may write.")


def _may_only_read(token: Mapping[str, Any]) -> bool:
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", ())
        return not any("repo.write" in scope.get("permissions", ()) for scope in scopes)
    return token.get("role") == "read"


def push(folder: str | Path, repository: str) -> str:
    """Upload a model folder, or a GGUF file, and return the address. A new repository is private.

    Only the weights, the config, the tokenizer, the generation settings, the licence and the card are sent. A run
    folder with several models gives all of them, each folder under its name, with the card that lists them.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    path = Path(folder)
    models = files_of_run(path) or [path]
    contents: dict[str, Path | bytes] = {}
    prefixes = []  # These are the places in the repository that get a model folder.
    for model in models:
        if model.is_file():
            contents |= {name: _content(file) for name, file in _files_of_gguf(model).items()}
            continue
        prefix = "" if model == path else f"{model.name}/"
        prefixes.append(prefix)
        contents |= {prefix + name: content for name, content in _contents_of_folder(model).items()}
    if models != [path]:
        contents |= {file.name: _content(file) for file in path.iterdir() if file.name in (CARD, *LICENCES)}
    additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
    api = HfApi()
    with hub_errors(f"Cannot push to {repository}", f"The model is safe in {folder}; the same command tries again."):
        url = api.create_repo(repository, private=True, exist_ok=True)
        earlier = api.list_repo_files(url.repo_id) if prefixes else []
        stale = [name for name in earlier if name not in contents and _would_be_stale(name, prefixes)]
        deletions = [CommitOperationDelete(name) for name in stale]
        api.create_commit(url.repo_id, [*deletions, *additions], commit_message="Upload with functrain")
    return str(url)


def _files_of_gguf(file: Path) -> dict[str, Path]:
    """Return the files to upload for a GGUF file.

    The Modelfile, card and licence beside it are included only in a run folder, where they are known to belong to it.
    """
    names = [file.name]
    if files_of_run(file.parent) is not None:  # Its card lists other files too, so it goes only with all of them.
        names += [file.with_suffix(".Modelfile").name, *LICENCES]
    elif file.with_name("metrics.jsonl").exists():
        names += _BESIDE_A_GGUF
    return {path.name: path for path in sorted(file.parent.iterdir()) if path.name in names and path.is_file()}


def _contents_of_folder(folder: Path) -> dict[str, Path | bytes]:
    contents = {name: _content(file) for name, file in _files_of_folder(folder).items()}
    # The folder may come from another tool, with local paths in its tokenizer's files. Loading them removes those.
    tokenizer = tokenizer_in(folder)
    return {**contents, **(tokenizer.files if tokenizer else {})}


def _files_of_folder(folder: Path) -> dict[str, Path]:
    present = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    if not any(map(is_weight_file, present)):
        raise InputError(f"{folder} holds no weights. Name a model's folder, such as a run's model/, or a GGUF file.")
    files = {name: file for name, file in present.items() if is_model_file(name)}
    if others := sorted(present.keys() - files.keys()):
        log.info(f"{len(others):,} files in {folder} are no part of the model and are not pushed, such as {others[0]}.")
    return files


def _content(file: Path) -> Path | bytes:
    """Return the file, or what to send in its place if it names a local path."""
    if file.name == ADAPTER_CONFIG:
        config = read_json(file)
        base = str(config.get("base_model_name_or_path"))
        is_local = Path(base).exists() or not (is_hub_id(base) or re.fullmatch(r"\w[\w.-]*", base))
        return json.dumps(config | {"base_model_name_or_path": None}, indent=2).encode() if is_local else file
    if file.name in ("config.json", GENERATION_CONFIG):
        return json_without_paths(file.read_bytes(), read_json(file))
    if file.name == CARD:
        card = Card.parse(file.read_bytes())
        return file if upgraded(card) == card else str(upgraded(card)).encode()
    return file


def _would_be_stale(path: str, prefixes: list[str]) -> bool:
    """Tell whether a push must delete this file from the repository, unless it replaces the file.

    Weights that are left from a push in another layout would be loaded in place of the new ones.
    """
    name = path.rpartition("/")[2]
    if path.removesuffix(name) not in prefixes:
        return False
    is_model_weights = is_weight_file(name) and name.startswith("model")
    return is_model_weights or name in (SIDE_FILE, *BESIDE_WEIGHTS)
