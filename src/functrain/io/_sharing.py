"""One rule says what may be shared with a model: files of known names, and settings that name no path.

Loading takes only these files from a model's folder, the Hub is asked only for them, and a push sends only them.
`_card.py` applies the rule to the text of a card, and `_tokenizer_files.py` to what a tokenizer's files say.
"""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from functrain.text._tokenizer_files import TOKENIZER_FILES

CARD = "README.md"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
SIDE_FILE = "functrain.json"
BESIDE_WEIGHTS = ("functrain.masks", "functrain.steps")

_LICENCE_STEMS = (
    "LICENSE LICENCE COPYING NOTICE USE_POLICY THIRD_PARTY_NOTICES MODEL_LICENSE LICENSE-MODEL LICENSE_MODEL "
    "LICENSE-CODE LICENSE-WEIGHTS LICENSE-DATA LICENSE-APACHE LICENSE-MIT"
)
LICENCES = tuple(
    spelling + suffix
    for stem in _LICENCE_STEMS.split()
    for spelling in (stem, stem.title(), stem.lower())
    for suffix in ("", ".txt", ".md", ".rst")
)
"""These are whole names, since a pattern such as LICENSE* would take LICENSE_KEY too."""

PROCESSOR_CONFIGS = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
"""These files tell how to prepare the inputs of a tower."""

COMPANIONS = (CARD, GENERATION_CONFIG, *PROCESSOR_CONFIGS, *LICENCES)
"""A bundle carries these files of the original model to its export, beside the tokenizer's."""

SMALL_FILES = ("config.json", ADAPTER_CONFIG, SIDE_FILE, *TOKENIZER_FILES, *COMPANIONS)
"""These patterns match all of a model's files but its tensors."""

_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_KEY_OF_A_PATH = re.compile(r"(.*_)?(path|dir|file|folder)s?")


def is_weight_file(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def is_model_file(name: str) -> bool:
    """Tell whether a file, named from the top of a model's folder, is a part of the model."""
    return is_weight_file(name) or any(fnmatchcase(name, pattern) for pattern in (*SMALL_FILES, *BESIDE_WEIGHTS))


def without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's config or its generation settings without the entries that name a file or a folder.

    Other tools note there where a model came from, under `_name_or_path` and under keys of their own. `auto_map` goes
    too, since it names code that is not copied.
    """
    kept: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "auto_map" or re.search(r"[/\\]", str(key)) or _names_a_path(str(key), value):
            continue
        kept[key] = without_paths(value) if isinstance(value, Mapping) else value
    return kept


def _names_a_path(key: str, value: Any) -> bool:
    if key in ("stop_strings", "chat_template"):  # These may well hold a slash, as in </answer>.
        return False
    if isinstance(value, list | tuple):
        return any(_names_a_path(key, item) or _holds_a_path(item) for item in value)
    if not isinstance(value, str):
        return False
    is_token = key.endswith("_token")
    return bool(_KEY_OF_A_PATH.fullmatch(key)) or (not is_token and ("/" in value or "\\" in value))


def _holds_a_path(value: Any) -> bool:
    return isinstance(value, Mapping) and without_paths(value) != value


def json_without_paths(content: bytes, settings: Mapping[str, Any]) -> bytes:
    """Return a JSON file's `content`, which holds `settings`. It keeps its bytes unless an entry must go."""
    kept = without_paths(settings)
    return content if kept == settings else (json.dumps(kept, indent=2) + "\n").encode()
