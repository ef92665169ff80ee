"""A model card has three parts: YAML front matter, a history of runs, and the original model's text.

A card is meant to be published. So it lists only what is known to be safe, and only what is still true.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml  # type: ignore[import-untyped]

from functrain._files import read_json, strict, write_text
from functrain.io._quantized.mlx_read import is_mlx
from functrain.io._sharing import CARD, LICENCES
from functrain.models import SIZES
from functrain.models._bundle import Bundle

_START = "<!-- functrain: start -->\n"
_END = "<!-- functrain: end -->\n"
_FORMAT = "<!-- functrain: format 2 -->\n"  # A history without this line may name files and folders.
_TITLE = """# How this model was made

functrain wrote this model, after any runs that are listed here, the oldest first. Any text below them is the card of
the model that it started from, and its figures are that model's.

"""
_HISTORY = re.compile(f"(?ms)^{_START}(.*?)^{_END}")
_FRONT_MATTER = re.compile(r"(?s)---\n(.*?\n)---(\n|\Z)")
_ENTRY = re.compile(r"    ([^:]+): (.*)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_URL = re.compile(r"https?://[^\s<>)\]]+")
_LOCAL_PATH = re.compile(
    r"""
    (?<![\w<)\]/])/[\w.-][\w .-]*/   # /home/me, but neither and/or nor </code>
    | (?<![\w.])(~|\.\.?|\$\{?\w+\}?)[/\\]   # ~/data, ./data or $HOME/data
    | \b[A-Za-z]:[/\\]   # C:/Users
    | file://
    """,
    re.VERBOSE,
)

_KEPT_METADATA = ("license", "license_name", "license_link", "language", "pipeline_tag", "library_name", "tags")
_FORMAT_TAGS = {
    "gguf",
    "llama.cpp",
    "transformers",
    "transformers.js",
    "safetensors",
    "pytorch",
    "onnx",
    "mlx",
    "peft",
    "gptq",
    "awq",
    "compressed-tensors",
    "4-bit",
    "8-bit",
}

_WORD = r"[\w-]+"
_AMOUNT = r"[\d.:]+ ?[A-Za-z%]{0,3}"
_MATRICES = r"[\w.*?=-]+"
_BUILT_IN = "|".join(["self", "builtin:python", "bytes", "own", "chatml", "alpaca", "plain", *SIZES])
_SAFE_TEXT = {
    **dict.fromkeys(("dtype", "export_dtype", "optimizer", "schedule", "init_method", "mask_method"), _WORD),
    **dict.fromkeys(("sparse_fmt", "quant_cfg", "rounding", "format"), _WORD),
    **dict.fromkeys(("pruning_strategy", "score", "scope", "prune_mode", "mode"), _WORD),
    **dict.fromkeys(("pattern", "max_size", "max_parameters", "prune_tokens", "ft_tokens"), _AMOUNT),
    **dict.fromkeys(("lora_matrices", "keep_precision"), _MATRICES),
    **dict.fromkeys(("model", "base model", "teacher", "tokenizer", "chat_template", "data", "eval_data"), _BUILT_IN),
}
"""A card may show the text of these options, if it has the form given here. Numbers and flags are always shown."""


@dataclass(frozen=True)
class Card:
    metadata: dict[str, Any] = field(default_factory=dict)
    """This is the front matter."""
    history: str = ""
    """functrain writes this part, between two markers."""
    text: str = ""
    """This is all the rest."""

    @classmethod
    def parse(cls, content: bytes) -> Self:
        text = content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        metadata: dict[str, Any] = {}
        if front_matter := _FRONT_MATTER.match(text):
            metadata = _parsed_yaml(front_matter[1])
            text = text[front_matter.end() :]
        history = _HISTORY.search(text)
        return cls(metadata, history[1] if history else "", _HISTORY.sub("", text))

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        return cls.parse(bundle.files.get(CARD, b""))

    def __str__(self) -> str:
        front_matter = history = ""
        if self.metadata:
            front_matter = f"---\n{yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True)}---\n"
        if self.history:
            history = _START + self.history + _END
        return front_matter + history + self.text

    @property
    def base_models(self) -> list[str]:
        """Return the models on the Hub that the front matter names as this one's base."""
        return [name for name in texts_in(self.metadata.get("base_model")) if is_hub_id(name)]

    def with_base_model(self, name: object) -> Self:
        """Name the base model in the front matter, if it is on the Hub, which then links the two."""
        if not is_hub_id(name):
            return self
        return replace(self, metadata=self.metadata | {"base_model": name})


def _parsed_yaml(text: str) -> dict[str, Any]:
    try:
        # This loader makes strings of all values, so that the language `no` stays Norwegian.
        metadata = yaml.load(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def texts_in(value: Any) -> list[str]:
    """Return the strings of an entry of the front matter, which may hold one or a list."""
    values = value if isinstance(value, list) else [value]
    return [text for text in values if isinstance(text, str)]


def is_hub_id(name: object) -> bool:
    """Tell whether `name` looks like `organization/model`, and is no relative path such as runs/small."""
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.exists()


def inherited(card: Card) -> Card:
    """Return what a model may take over from the card of the model that it is made from."""
    card = _shareable(card)
    if card.text.strip() and not card.history:
        return replace(card, history=_FORMAT + _TITLE)  # The title says whose figures the text gives.
    return card


def upgraded(card: Card) -> Card:
    """Clean a card of format 1, whose history may name local files. Any other card is returned unchanged."""
    return _shareable(card) if card.history and not card.history.startswith(_FORMAT) else card


def _shareable(card: Card) -> Card:
    """Return the card with only what is safe to publish.

    The front matter keeps only known keys, which leaves out evaluation scores. The text keeps only the lines that name
    no local path.
    """
    metadata = {key: value for key, value in card.metadata.items() if _is_kept(key, value)}
    if base_models := card.base_models:
        metadata["base_model"] = base_models[0] if len(base_models) == 1 else base_models
    local_bases = set(texts_in(card.metadata.get("base_model"))) - {*base_models, ""}
    lines = [
        line
        for line in card.text.splitlines(keepends=True)
        if not _has_local_path(line) and not any(name in line for name in local_bases)
    ]
    return Card(metadata, _shareable_history(card), "".join(lines))


def _has_local_path(text: str) -> bool:
    return bool(_LOCAL_PATH.search(_URL.sub("", text)))


def _is_kept(key: str, value: Any) -> bool:
    if key.startswith("extra_gated_"):  # These are the terms that a user of the model must accept.
        return True
    if key == "license_link":
        return value in LICENCES or str(value).startswith(("https://", "http://"))
    texts = texts_in(value)
    is_text_alone = isinstance(value, str) or value == texts
    return key in _KEPT_METADATA and is_text_alone and not any(map(_has_local_path, texts))


def _shareable_history(card: Card) -> str:
    """Return the card's history. Format 1 listed every option, so its entries that may name files are dropped."""
    if not card.history or card.history.startswith(_FORMAT):
        return card.history

    def is_safe(line: str) -> bool:
        entry = _ENTRY.match(line)
        if not entry:
            return True
        try:
            value = json.loads(entry[2])
        except ValueError:
            return False
        return _is_safe(entry[1], value) or value in card.base_models

    return _FORMAT + "".join(filter(is_safe, card.history.splitlines(keepends=True)))


def _is_safe(option: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_safe(option, item) for item in value)
    if isinstance(value, str):
        return option in _SAFE_TEXT and bool(re.fullmatch(_SAFE_TEXT[option], value, re.ASCII))
    return isinstance(value, int | float)


def with_run(bundle: Bundle, command: str | None, options: Mapping[str, Any], figures: Mapping[str, Any]) -> Bundle:
    """Return the bundle with one more run in its card, as `card_with_run` adds it."""
    card = card_with_run(Card.of(bundle), command, options, figures)
    return replace(bundle, files={**bundle.files, CARD: str(card).encode()})


def card_with_run(
    card: Card,
    command: str | None,
    options: Mapping[str, Any],
    figures: Mapping[str, Any],
    files: Sequence[Mapping[str, str]] = (),
) -> Card:
    """Return the card with one more run in its history.

    The `options` and the figure `base model` are filtered. Other `figures` are published as given, so the caller
    must put no user's text there. So are the `files` of a run that made several, which are the rows of a table.
    """
    base_model = figures.get("base model")
    if not (is_hub_id(base_model) or _is_safe("base model", base_model)):
        figures = {**figures, "base model": None}
    options = {name: value for name, value in strict(options).items() if name.isidentifier() and _is_safe(name, value)}

    heading = f"functrain {command}" if command and re.fullmatch(_WORD, command) else "A script"
    run = f"## {heading}\n\n{_code_block(figures)}\n"
    if files:
        run += f"{_table(files)}\n"
    run += f"<details><summary>Options</summary>\n\n{_code_block(options)}\n</details>\n\n"

    card = inherited(card)
    metadata = card.metadata
    if not metadata.keys() - {"base_model"}:
        metadata = metadata | {"pipeline_tag": "text-generation", "tags": ["functrain"]}
    return Card(metadata, (card.history or _FORMAT + _TITLE) + run, card.text).with_base_model(base_model)


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _code_block(values: Mapping[str, Any]) -> str:
    """Return the values as a Markdown code block. Each is JSON on one indented line, so none can act as markup."""
    shown = {name: value for name, value in strict(values).items() if value not in (None, [])}
    return "".join(f"    {name}: {json.dumps(value)}\n" for name, value in shown.items())


def _for_format(card: Card, library: str) -> Card:
    """Return the card with the library and the tags of the format that is written, in place of the original's."""
    metadata = dict(card.metadata)
    tags = [tag for tag in texts_in(metadata.pop("tags", None)) if tag.lower() not in _FORMAT_TAGS]
    if library != "transformers":
        metadata["library_name"] = library
        tags.append(library)
    elif "library_name" in metadata:
        metadata["library_name"] = "transformers"
    if tags:
        metadata["tags"] = tags
    return replace(card, metadata=metadata)


def write_card(file: Path, card: Card, *, gguf: bool, edited: Path | None) -> None:
    """Write `card`. If the file `edited` exists, its text and front matter are kept, with the history of `card`."""
    if edited and edited.is_file():
        existing = upgraded(Card.parse(edited.read_bytes()))
        if not existing.history:  # It is then the card of the weights being replaced, with their scores.
            existing.metadata.pop("model-index", None)
        card = Card(card.metadata | existing.metadata, card.history or existing.history, existing.text)
    config_file = file.with_name("config.json")
    is_for_mlx = not gguf and config_file.is_file() and is_mlx(read_json(config_file))
    if text := str(_for_format(card, "gguf" if gguf else "mlx" if is_for_mlx else "transformers")):
        write_text(file, text)


def rewrite_card(folder: Path, bundle: Bundle) -> None:
    """Give the card in `folder` the bundle's history. The folder is a model's, or a run's that holds a GGUF file."""
    is_gguf = not any(folder.glob("model*.safetensors"))
    write_card(folder / CARD, Card.of(bundle), gguf=is_gguf, edited=folder / CARD)
