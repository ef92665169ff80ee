"""A tokenizer's files are saved with a model, so they must load the same way in any folder, and name no local path."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)

CONFIG = "tokenizer_config.json"
RULES = "tokenizer.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"
"""This class follows `tokenizer.json` to the letter. transformers 4 and 5 both know it by this name."""

_SENTENCEPIECE_MODEL = re.compile(r".*\.model(\.v\d)?")

# These settings say where the files once lay or how they were fetched, or name code that is not copied with them.
_PRIVATE_SETTING = re.compile(r".*_(file|files|path|dir)|token|use_auth_token|proxies|is_local|auto_map")
_LOCAL_PATH = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:\\)\S")


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in TOKENIZER_FILES)


def portable(files: Mapping[str, bytes], stock: Any, class_name: str) -> dict[str, bytes]:
    """Return the files of the loaded tokenizer `stock` so that they load alike in any folder, and hold no local path.

    `AutoTokenizer` chooses a class by the `config.json` beside the files, and each class has its own rules and default
    tokens. An adapter or a checkpoint has no `config.json`, so the tokenizer's own config has to name the class.
    """
    stored = json.loads(files.get(CONFIG, b"{}"))
    config = {name: value for name, value in stored.items() if not _is_private(name, value)}
    if str(config.get("tokenizer_class")).removesuffix("Fast") != class_name.removesuffix("Fast"):
        config["tokenizer_class"] = class_name
    for name, token in stock.special_tokens_map.items():
        config.setdefault(name, token)

    cleaned = dict(files)
    if config != stored:
        cleaned[CONFIG] = (json.dumps(config, indent=2) + "\n").encode()
    for name, content in files.items():
        if _SENTENCEPIECE_MODEL.fullmatch(name):
            cleaned[name] = _without_training_paths(content)
    return cleaned


def _is_private(name: str, value: Any) -> bool:
    if _PRIVATE_SETTING.fullmatch(name):
        return True
    is_text = name.endswith("_token") or name == "chat_template"
    return isinstance(value, str) and not is_text and _LOCAL_PATH.match(value) is not None


def _without_training_paths(content: bytes) -> bytes:
    """Remove the paths of the training files that a SentencePiece model, which is a protobuf message, records."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from transformers.convert_slow_tokenizer import import_protobuf

    try:
        model = import_protobuf().ModelProto.FromString(content)
    except DecodeError:  # tiktoken's vocabularies are plain text, and go by the same name.
        return content
    path_fields = [
        (model.trainer_spec, "input"),
        (model.trainer_spec, "model_prefix"),
        (model.normalizer_spec, "normalization_rule_tsv"),
        (model.denormalizer_spec, "normalization_rule_tsv"),
    ]
    filled = [(spec, name) for spec, name in path_fields if getattr(spec, name)]
    for spec, name in filled:
        spec.ClearField(name)
    return bytes(model.SerializeToString()) if filled else content
