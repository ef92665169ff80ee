"""Ollama's `Modelfile`, for `ollama create NAME -f Modelfile`."""

import hashlib
import logging
import re
from pathlib import Path

from functrain._files import write_text
from functrain.errors import InputError
from functrain.io._gguf.metadata import sampling_settings
from functrain.models._bundle import Bundle, stop_tokens
from functrain.text._chat import Chat
from functrain.text._tokenizer import HFTokenizer

log = logging.getLogger("functrain")

_FROM = re.compile(r'FROM "?\./([^"\n]+)"?\n')
_SEAL = "# functrain replaces this file with the model, unless it is edited. Checksum: "
_CONTENT = "\ue000"  # from the private use area, so that no template has it


def require_nameable(file: Path) -> None:
    """A Modelfile has no way to escape a line break or a quote, so either would add to what it says."""
    if not file.name.isprintable() or '"' in file.name:
        raise InputError(f"A Modelfile cannot name the file {file.name!r}. Leave out quotes and control characters.")


def write_modelfile(file: Path, bundle: Bundle) -> None:
    """Write `Modelfile` beside `file`. If that was edited, or serves another model, ours is `NAME.Modelfile`."""
    lines = _lines(file, bundle)
    usual, named = file.with_name("Modelfile"), file.with_suffix(".Modelfile")
    free = [path for path in (usual, named) if _may_replace(path, file)]
    # One that was only added to is still right.
    if usual not in free and usual.is_file() and set("\n".join(lines).splitlines()) <= set(_read(usual).splitlines()):
        free = [path for path in free if path.exists()]
    elif usual not in free:
        ours = f"That of {file.name} is {named.name}." if free else f"So does {named.name}, and none is written."
        log.info(f"{usual} stays, since it was edited or serves another model. {ours}")
    for path in free:
        if path == free[0] or path.exists():
            write_text(path, _sealed("".join(f"{line}\n" for line in lines)))


def _lines(file: Path, bundle: Bundle) -> list[str]:
    lines = [f"FROM ./{file.name}" if re.fullmatch(r"[\w.+-]+", file.name) else f'FROM "./{file.name}"']
    if isinstance(tokenizer := bundle.tokenizer, HFTokenizer):
        stops = tokenizer.stock.convert_ids_to_tokens([x for x in stop_tokens(bundle) if x < tokenizer.size])
        if tokenizer.chat and (template := _go_template(tokenizer.chat)):
            lines.append(f'TEMPLATE """{template}"""')
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    for name, value in sampling_settings(bundle).items():
        parameter = "repeat_penalty" if name == "repetition_penalty" else name
        lines.append(f"PARAMETER {parameter} {int(value) if name == 'top_k' else f'{value:.7g}'}")
    return lines


def _sealed(text: str) -> str:
    """Add a checksum, which later tells whether the file was edited. A lone FROM line holds nothing to lose."""
    if _FROM.fullmatch(text):
        return text
    return f"{text}{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n"


def _read(modelfile: Path) -> str:
    return modelfile.read_text(encoding="utf-8", errors="replace")


def _may_replace(modelfile: Path, file: Path) -> bool:
    """Tell whether there is none, or one that we wrote and nobody edited, for `file` or for a model that is gone."""
    if not modelfile.is_file():
        return not modelfile.exists()
    text = _read(modelfile)
    first_line = _FROM.match(text)
    if not first_line or text != _sealed(text.rpartition(_SEAL)[0] or text):
        return False
    return first_line[1] == file.name or not (modelfile.parent / first_line[1]).exists()


def _go_template(chat: Chat) -> str | None:
    """From what the chat template puts between the turns. With None, Ollama looks for a template that it knows."""

    def between(*roles: str) -> list[str]:
        turns = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            text = chat.rendered(turns, {}, prompt=True)
        except InputError:  # it rejects these roles
            return []
        # Ollama adds the BOS itself.
        return list(text.removeprefix(chat.hf.decode(chat.hf("")["input_ids"][:1])).split(_CONTENT))

    plain, with_system = between("user", "assistant", "user"), between("system", "user")
    if len(plain) != 4 or re.search(r'\{\{|"""', "".join(plain + with_system)) or plain[1] != plain[3]:
        return None
    if any(part.endswith("{") for part in plain + with_system):  # It would run into the braces that follow it.
        return None
    opening, after_user, after_answer, _ = plain
    before_system, after_system = with_system[:2] if len(with_system) == 3 else (opening, "\n\n")
    return (
        "{{ range $i, $_ := .Messages }}"
        f'{{{{ if eq .Role "system" }}}}{before_system}{{{{ .Content }}}}{after_system}'
        f'{{{{ else if eq .Role "user" }}}}{{{{ if eq $i 0 }}}}{opening}{{{{ end }}}}{{{{ .Content }}}}{after_user}'
        f"{{{{ else }}}}{{{{ .Content }}}}{{{{ if gt (len (slice $.Messages $i)) 1 }}}}{after_answer}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )
