"""The part of a model card that says how the model was made. The source's own card stays, below it."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from functrain.io._bundle import Bundle
from functrain.io._files import replacing_file, strict

CARD = "README.md"

_START, _END = b"<!-- functrain: start -->\n", b"<!-- functrain: end -->\n"
_HISTORY = re.compile(b"(?ms)^" + _START + b".*?^" + _END)
_FRONT_MATTER = re.compile(rb"(?s)(\xef\xbb\xbf)?---\r?\n.*?\n---\r?\n")
_NEW_FRONT_MATTER = b"---\npipeline_tag: text-generation\ntags: [functrain]\n---\n"
_TITLE = b"""# How this model was made

functrain changed it in these runs, the oldest first. Any text below them is the card of the model that they started
from, and its figures are that model's.

"""


def with_run(bundle: Bundle, command: str | None, options: Mapping[str, Any], figures: Mapping[str, Any]) -> Bundle:
    """With one more run in its card. Users' text is JSON in a code block, so none of it is markup."""

    def block(values: Mapping[str, Any]) -> str:
        shown = {name: _public(value) for name, value in strict(values).items() if value not in (None, [])}
        return "".join(f"    {json.dumps(name)[1:-1]}: {json.dumps(value)}\n" for name, value in shown.items())

    name = f"functrain {command}" if command and re.fullmatch(r"[\w-]+", command) else "A script"
    run = f"## {name}\n\n{block(figures)}\n<details><summary>Options</summary>\n\n{block(options)}\n</details>\n\n"
    card = _with_base_model(bundle.files.get(CARD, _NEW_FRONT_MATTER), str(figures.get("base model")))
    so_far = found[0].removesuffix(_END) if (found := _HISTORY.search(card)) else _START + _TITLE
    return replace(bundle, files={**bundle.files, CARD: with_history_of(so_far + run.encode() + _END, card)})


def _with_base_model(card: bytes, name: str) -> bytes:
    """The Hub links a model to the one in its front matter, where the source's card names the source's own base."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or Path(name).exists():
        return card
    front = found[0] if (found := _FRONT_MATTER.match(card)) else b""
    others = re.sub(rb"(?m)^base_model(_relation)?:.*\n([ -] .*\n)*", b"", front or _NEW_FRONT_MATTER)
    start, _, rest = others.partition(b"\n")
    return start + f"\nbase_model: {name}\n".encode() + rest + card[len(front) :]


def rewrite_card(folder: Path, bundle: Bundle) -> None:
    """Give the card in a model's folder the history that the bundle's has."""
    card = (folder / CARD).read_bytes() if (folder / CARD).exists() else bundle.files[CARD]
    with replacing_file(folder / CARD) as scratch:
        scratch.write_bytes(with_history_of(bundle.files[CARD], card))


def with_history_of(source: bytes, card: bytes) -> bytes:
    """`card`, with our part taken from `source` if that has one."""
    if not (history := _HISTORY.search(source)):
        return card
    front = _FRONT_MATTER.match(card)
    start, end = own.span() if (own := _HISTORY.search(card)) else (front.end() if front else 0,) * 2
    return card[:start] + history[0] + card[end:]


def _public(value: Any) -> Any:
    """A card may be published, so it does not tell where files lie on this machine."""
    if isinstance(value, list):
        return [_public(entry) for entry in value]
    return re.sub(r"(^|[,=])(/|~|\.\./)[^,]*", _last_part, value) if isinstance(value, str) else value


def _last_part(found: re.Match[str]) -> str:
    return found[1] + PurePath(found[0].removeprefix(found[1])).name
