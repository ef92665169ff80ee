"""A GGUF file describes its model with a name, the base model, the licence and the sampling settings.

None of it comes from a path, and no run changes it, so a file's size is known before the run that makes it.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import gguf

from functrain.io._card import Card, inherited, texts_in
from functrain.io._companions import generation_settings, shareable
from functrain.io._gguf.read_settings import as_written
from functrain.io._sharing import CARD, GENERATION_CONFIG, LICENCES
from functrain.models._bundle import Bundle

_GENERAL = gguf.Keys.General
_HUB = "https://huggingface.co/"
_LICENCE_TEXT = "functrain.licence."  # The file's name follows.
_LICENCE_KEYS = {
    "license": _GENERAL.LICENSE,
    "license_name": _GENERAL.LICENSE_NAME,
    "license_link": _GENERAL.LICENSE_LINK,
}
_SAMPLING_KEYS = {
    "temperature": _GENERAL.SAMPLING_TEMP,
    "top_k": _GENERAL.SAMPLING_TOP_K,
    "top_p": _GENERAL.SAMPLING_TOP_P,
    "min_p": _GENERAL.SAMPLING_MIN_P,
    "repetition_penalty": _GENERAL.SAMPLING_PENALTY_REPEAT,
}


def sampling_settings(bundle: Bundle) -> dict[str, float]:
    """Return the generation settings that llama.cpp and Ollama have too, under transformers' names."""
    settings = generation_settings(bundle.files)
    if settings.get("do_sample") is False:
        settings["temperature"] = 0.0
    return {name: settings[name] for name in _SAMPLING_KEYS if _is_setting(settings.get(name))}


def _is_setting(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**31


def add_metadata(writer: gguf.GGUFWriter, bundle: Bundle, parameters: int) -> None:
    card = inherited(Card.of(bundle))
    size = gguf.model_weight_count_rounded_notation(parameters)
    base_models = card.base_models
    origin = base_models[0].partition("/")[2] if base_models else f"{writer.arch}-{size}"
    # If the name has phi3 or phi-3 in it, llama.cpp assumes that model's special tokens, and fails without them.
    origin = re.sub(r"(?i)(phi)-?3", r"\1_3", origin)
    writer.add_name(f"{origin}-functrain")
    writer.add_size_label(size)

    if base_models:
        writer.add_base_model_count(len(base_models))
    for index, repository in enumerate(base_models):
        organization, _, name = repository.partition("/")
        writer.add_base_model_name(index, name)
        writer.add_base_model_organization(index, organization)
        writer.add_base_model_repo_url(index, _HUB + repository)

    licence_files = sorted(bundle.files.keys() & LICENCES)
    # "other" is the Hub's word for a licence that only its text describes.
    metadata = {"license": "other"} | card.metadata if licence_files else card.metadata
    for name, key in _LICENCE_KEYS.items():
        writer.add_string(key, ",".join(texts_in(metadata.get(name))))  # The writer skips an empty string.
    for name in licence_files:
        writer.add_string(_LICENCE_TEXT + name, bundle.files[name].decode(errors="replace"))
    writer.add_languages(texts_in(metadata.get("language")))

    for name, value in sampling_settings(bundle).items():
        if name == "top_k":
            writer.add_int32(_SAMPLING_KEYS[name], int(value))
        else:
            writer.add_float32(_SAMPLING_KEYS[name], value)


def companions_in(fields: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the card, the licence and the generation settings that a file's `fields` hold, as a bundle's files."""
    licences = {name: fields.get(_LICENCE_TEXT + name) for name in LICENCES}
    files = {name: text.encode() for name, text in licences.items() if isinstance(text, str)}

    metadata = {name: fields[key] for name, key in _LICENCE_KEYS.items() if key in fields}
    if languages := texts_in(fields.get(_GENERAL.LANGUAGES)):
        metadata["language"] = languages
    urls = [url for key, url in fields.items() if key.startswith("general.base_model.") and key.endswith(".repo_url")]
    metadata["base_model"] = [url.removeprefix(_HUB) for url in texts_in(urls) if url.startswith(_HUB)]
    files[CARD] = str(Card(metadata)).encode()

    sampling = {name: fields[key] for name, key in _SAMPLING_KEYS.items() if _is_setting(fields.get(key))}
    if sampling:
        token_ids = {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}
        files[GENERATION_CONFIG] = json.dumps(token_ids | _for_transformers(sampling), indent=2).encode()
    return shareable(files)


def _for_transformers(sampling: Mapping[str, float]) -> dict[str, Any]:
    settings = {name: int(value) if name == "top_k" else as_written(value) for name, value in sampling.items()}
    if settings.get("temperature") == 0:
        del settings["temperature"]
        return settings | {"do_sample": False}
    samples = settings.keys() - {"repetition_penalty"}
    return settings | {"do_sample": True} if samples else settings
