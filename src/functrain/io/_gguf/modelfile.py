"""A `Modelfile` is written beside each GGUF file, for `ollama create NAME -f Modelfile`."""

import hashlib
import logging
import re
from pathlib import Path

from functrain._files import write_text
from functrain.errors import InputError
from functrain.io._gguf.metadata import sampling_settings
from functrain.io._hub import files_of_run
from functrain.models._bundle import Bundle, stop_tokens
from functrain.text._chat import Chat
from functrain.text._tokenizer import HFTokenizer

log = logging.getLogger("functrain")

_FROM = re.compile(r'FROM "?\./([^"\n]+)"?\n')
_SEAL = "# functrain replaces this file with the model, unless it is edited. Checksum: "
_CONTENT = "\ue000"  # It is from the private use area, so no template has it.


def require_nameable(file: Path) -> None:
    """Raise if the file's name has a quote or a control character, which a Modelfile has no way to escape."""
    if not file.name.isprintable() or '"' in file.name:
        raise InputError(f"A Modelfile cannot name the file {file.name!r}. Leave out quotes and control characters.")


def write_modelfile(file: Path, bundle: Bundle) -> None:
    """Write `Modelfile` beside `file`. If that was edited, or serves another model, the new one is `NAME.Modelfile`.

    In a run with several models, each one's is `NAME.Modelfile`.
    """
    text = "".join(f"{line}\n" for line in _lines(file, bundle))
    usual = file.with_name("Modelfile")
    named = file.with_suffix(".Modelfile")
    may_write_named = _may_replace(named, file)
    if files_of_run(file.parent) is not None:
        if may_write_named:
            write_text(named, _sealed(text))
        return
    needs_named = False
    if _may_replace(usual, file):
        write_text(usual, _sealed(text))
    elif not _has_every_line(usual, text):  # A Modelfile to which the user only added lines is still right.
        needs_named = True
        outcome = f"That of {file.name} is {named.name}."
        if not may_write_named:
            outcome = f"So does {named.name}, and none is written."
        log.info(f"{usual} stays, since it was edited or serves another model. {outcome}")
    if may_write_named and (needs_named or named.exists()):  # One from an earlier export must not go stale.
        write_text(named, _sealed(text))


def _has_every_line(modelfile: Path, text: str) -> bool:
    return modelfile.is_file() and set(text.splitlines()) <= set(_read(modelfile).splitlines())


def _lines(file: Path, bundle: Bundle) -> list[str]:
    lines = [f"FROM ./{file.name}" if re.fullmatch(r"[\w.+-]+", file.name) else f'FROM "./{file.name}"']
    tokenizer = bundle.tokenizer
    if isinstance(tokenizer, HFTokenizer):
        template = _go_template(tokenizer.chat) if tokenizer.chat else None
        if template:
            lines.append(f'TEMPLATE """{template}"""')
        stop_ids = [token_id for token_id in stop_tokens(bundle) if token_id < tokenizer.size]
        stops = tokenizer.stock.convert_ids_to_tokens(stop_ids)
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
    """Tell whether `modelfile` may be written.

    It may if it does not exist, or if it is unedited since functrain wrote it, and names either `file` or a model file
    that no longer exists.
    """
    if not modelfile.is_file():
        return not modelfile.exists()
    text = _read(modelfile)
    first_line = _FROM.match(text)
    if not first_line or text != _sealed(text.rpartition(_SEAL)[0] or text):
        return False
    return first_line[1] == file.name or not (modelfile.parent / first_line[1]).exists()


def _go_template(chat: Chat) -> str | None:
    """Return a template for Ollama, made of what the chat template puts between the turns.

    If that cannot be done it returns None, and Ollama then looks for a template that it knows.
    """

    def between(*roles: str) -> list[str]:
        turns = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            text = chat.rendered(turns, {}, prompt=True)
        except InputError:  # The template rejects these roles.
            return []
        bos = chat.hf.decode(chat.hf("")["input_ids"][:1])  # Ollama adds it itself.
        return list(text.removeprefix(bos).split(_CONTENT))

    plain = between("user", "assistant", "user")
    with_system = between("system", "user")
    if len(plain) != 4:
        return None
    opening, after_user, after_answer, after_last_user = plain
    parts = plain + with_system
    has_go_syntax = re.search(r'\{\{|"""', "".join(parts))
    runs_into_braces = any(part.endswith("{") for part in parts)
    if after_user != after_last_user or has_go_syntax or runs_into_braces:
        return None
    before_system, after_system = with_system[:2] if len(with_system) == 3 else (opening, "\n\n")
    return (
        "{{ range $i, $_ := .Messages }}"
        f'{{{{ if eq .Role "system" }}}}{before_system}{{{{ .Content }}}}{after_system}'
        f'{{{{ else if eq .Role "user" }}}}{{{{ if eq $i 0 }}}}{opening}{{{{ end }}}}{{{{ .Content }}}}{after_user}'
        f"{{{{ else }}}}{{{{ .Content }}}}{{{{ if gt (len (slice $.Messages $i)) 1 }}}}{after_answer}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )
