"""Ollama's `Modelfile`, for `ollama create NAME -f Modelfile`."""

import re
from pathlib import Path

from functrain.errors import InputError
from functrain.io._bundle import Bundle, stop_tokens
from functrain.io._chat import Chat
from functrain.io._files import write_text
from functrain.io._tokenizer import HFTokenizer

_CONTENT = "\ue000"  # from the private use area, so that no template has it


def write_modelfile(file: Path, bundle: Bundle) -> None:
    """Beside `file`. One that is there already may have been edited, so it stays; if it is another model's, ours gets
    the model's name.
    """
    lines = [f"FROM ./{file.name}" if re.fullmatch(r"[\w.+-]+", file.name) else f'FROM "./{file.name}"']
    if isinstance(tokenizer := bundle.tokenizer, HFTokenizer):
        stops = tokenizer.stock.convert_ids_to_tokens(
            [x for x in dict.fromkeys(stop_tokens(bundle)) if x < tokenizer.size]
        )
        if tokenizer.chat and (template := _go_template(tokenizer.chat)):
            lines.append(f'TEMPLATE """{template}"""')
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    for path in (file.with_name("Modelfile"), file.with_suffix(".Modelfile")):
        if not path.exists():
            write_text(path, "\n".join(lines) + "\n")
        if path.is_file() and lines[0].encode() in path.read_bytes().splitlines():
            return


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
    opening, after_user, after_answer, _ = plain
    before_system, after_system = with_system[:2] if len(with_system) == 3 else (opening, "\n\n")
    return (
        "{{ range $i, $_ := .Messages }}"
        f'{{{{ if eq .Role "system" }}}}{before_system}{{{{ .Content }}}}{after_system}'
        f'{{{{ else if eq .Role "user" }}}}{{{{ if eq $i 0 }}}}{opening}{{{{ end }}}}{{{{ .Content }}}}{after_user}'
        f"{{{{ else }}}}{{{{ .Content }}}}{{{{ if gt (len (slice $.Messages $i)) 1 }}}}{after_answer}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )
