"""What a tokenizer's files must say, and must not, once they leave with a model."""

import json
import re
from collections.abc import Iterator, Mapping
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
"""The class that follows `tokenizer.json` to the letter. transformers 4 and 5 both know it by this name."""

_SENTENCEPIECE_MODEL = re.compile(r".*\.model(\.v\d)?")

# Where the files once lay, how they were fetched, and code that is not copied with them.
_PRIVATE_SETTING = re.compile(r".*_(file|files|path|dir)|token|use_auth_token|proxies|is_local|auto_map")
_LOCAL_PATH = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:\\)\S")

# By field number: the trainer's `input` and `model_prefix`, and the rule file of the normalizer and the denormalizer.
_SENTENCEPIECE_PATHS = {2: (1, 2), 3: (6,), 5: (6,)}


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

    result = dict(files)
    if config != stored:
        result[CONFIG] = (json.dumps(config, indent=2) + "\n").encode()
    for name, content in files.items():
        if _SENTENCEPIECE_MODEL.fullmatch(name):
            result[name] = _without_training_paths(content)
    return result


def _is_private(name: str, value: Any) -> bool:
    if _PRIVATE_SETTING.fullmatch(name):
        return True
    is_text = name.endswith("_token") or name == "chat_template"
    return isinstance(value, str) and not is_text and _LOCAL_PATH.match(value) is not None


def _without_training_paths(model: bytes) -> bytes:
    """A SentencePiece model is a protobuf message, and records which files it was trained on."""
    parts = []
    try:
        for number, field, content in _fields(model):
            if number not in _SENTENCEPIECE_PATHS:
                parts.append(field)
                continue
            kept = b"".join(inner for key, inner, _ in _fields(content) if key not in _SENTENCEPIECE_PATHS[number])
            parts.append(field[:1] + _varint(len(kept)) + kept)
    except ValueError:  # tiktoken's vocabularies are plain text, and go by the same name
        return model
    return b"".join(parts)


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the number of each field in a protobuf message, all of the field's bytes, and those of its content."""
    end = 0
    while end < len(message):
        start = end
        tag, position = _read_varint(message, start)
        match tag & 7:
            case 0:
                _, end = _read_varint(message, position)
            case 2:
                size, position = _read_varint(message, position)
                end = position + size
            case 5:
                end = position + 4
            case _:
                raise ValueError("SentencePiece has no field of this kind")
        if end > len(message):
            raise ValueError("the message is cut short")
        yield tag >> 3, message[start:end], message[position:end]


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """Return the number that begins at `start`, and the position after it."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise ValueError("the number does not end")


def _varint(value: int) -> bytes:
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _varint(value >> 7)
