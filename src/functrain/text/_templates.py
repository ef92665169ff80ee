"""This module gives a tokenizer a chat template, with a note in it that records the prompt format it is tuned for."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from functrain.errors import InputError, first_line
from functrain.text._tokenizer import HFTokenizer, Tokenizer, editable_copy, tokenizer_in, with_tokens
from functrain.text._tokenizer_files import CONFIG

log = logging.getLogger("functrain")

Templates: TypeAlias = dict[str, str]
"""A tokenizer may have several templates, under names such as default and tool_use."""

ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n"
)
ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"

# This is ChatML, with tools, calls and reasoning in the tags that Qwen's models use, since servers parse those.
_CHATML = r"""{%- set system = messages[0].content if messages[0].role == 'system' else '' -%}
{%- if system or tools -%}
    {{- '<|im_start|>system\n' + system -}}
    {%- if tools -%}
        {{- ('\n\n' if system else '') + '<tools>\n' -}}
        {%- for tool in tools -%}{{- tool | tojson -}}{{- '\n' -}}{%- endfor -%}
        {{- '</tools>' -}}
    {%- endif -%}
    {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for turn in messages -%}
    {%- if not (loop.first and turn.role == 'system') -%}
        {{- '<|im_start|>' + turn.role + '\n' -}}
        {%- if turn.reasoning_content -%}{{- '<think>\n' + turn.reasoning_content + '\n</think>\n\n' -}}{%- endif -%}
        {{- turn.content or '' -}}
        {%- for call in turn.tool_calls or [] -%}
            {{- ('\n' if turn.content or not loop.first else '') + '<tool_call>\n{"name": ' -}}
            {{- call.function.name | tojson -}}{{- ', "arguments": ' -}}{{- call.function.arguments | tojson -}}
            {{- '}\n</tool_call>' -}}
        {%- endfor -%}
        {{- '<|im_end|>\n' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}"""

# The templates `alpaca` and `plain` write the same text as `data` makes of a record when there is no chat template.
_RECORD_PROMPT = r"""{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' -%}
{{- system + (PREAMBLE) -}}
{%- for turn in messages -%}
    {%- if turn.role == 'user' -%}{{- BEFORE + turn.content + AFTER -}}
    {%- elif turn.role == 'assistant' -%}{{- turn.content + eos_token -}}
    {%- endif -%}
{%- endfor -%}"""
# A chat gives a record's input under Alpaca's heading, and then gets the preamble that such a record was tuned with.
_LAST_QUESTION = "messages[-2 if messages[-1].role == 'assistant' and messages | length > 1 else -1].content"
_ALPACA_PREAMBLE = rf"{ALPACA_WITH_INPUT!r} if '\n\n### Input:\n' in {_LAST_QUESTION} else {ALPACA!r}"


def _record_prompt(preamble: str, before: str, after: str) -> str:
    """Fill in the template. The `preamble` is a Jinja expression, and the others are text."""
    return _RECORD_PROMPT.replace("PREAMBLE", preamble).replace("BEFORE", repr(before)).replace("AFTER", repr(after))


_BUILT_IN = {
    "chatml": _CHATML,
    "alpaca": _record_prompt(_ALPACA_PREAMBLE, "### Instruction:\n", "\n\n### Response:"),
    "plain": _record_prompt("''", "", ""),
}
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")

# The note is a Jinja comment, so it travels with the template through every tool, and into GGUF.
_NOTE = "{{# functrain prompt: {} #}}"
_NOTE_AT_END = re.compile(r"\{# functrain prompt: (\w+) #\}$")


class _Choice(NamedTuple):
    templates: Templates
    control_tokens: list[str]
    """The templates write these, so the tokenizer must have them."""


def remembered_prompt(tokenizer: object) -> str | None:
    """Return `alpaca`, `plain` or `chat`, if the tokenizer was given its template by `with_template`."""
    if not isinstance(tokenizer, HFTokenizer):
        return None
    note = _NOTE_AT_END.search(_templates_of(tokenizer.stock).get("default", ""))
    return note[1] if note else None


def with_template(tokenizer: Tokenizer, template: str | Path | Tokenizer) -> Tokenizer:
    """Return a new tokenizer with this chat template, and with the control tokens that the template needs.

    `template` is a built-in name, `own`, a Jinja file, another model's folder or Hub id, or another tokenizer.
    """
    changed = editable_copy(tokenizer)
    choice = _chosen(str(template) if isinstance(template, Path) else template, changed.stock)

    vocabulary = changed.stock.get_vocab()
    if missing := [token for token in choice.control_tokens if token not in vocabulary]:
        # A tokenizer that splits special tokens would split these too, so it gets them as ordinary ones.
        changed = with_tokens(changed, missing, special=not changed.stock.split_special_tokens)
        log.info(f"The chat template's {', '.join(missing)} are new to this model, until it is tuned with them.")

    prompt = template if template in ("alpaca", "plain") else "chat"
    templates = {name: _with_note(text, str(prompt)) for name, text in choice.templates.items()}
    changed.stock.chat_template = templates["default"] if templates.keys() == {"default"} else templates
    changed.files = _with_template_files(changed.files, templates)
    return changed


def _chosen(template: str | Tokenizer, stock: Any) -> _Choice:
    """Find the `template` for transformers' tokenizer `stock`."""
    if not isinstance(template, str):
        return _taken_from("The other tokenizer", getattr(template, "stock", None))
    if template in _BUILT_IN:
        starts_with_bos = stock("a")["input_ids"][:1] == [stock.bos_token_id]
        start = "{{- bos_token -}}\n" if starts_with_bos else ""
        return _from_text(template, start + _BUILT_IN[template], stock)
    if template == "own":
        return _Choice(_taken_from("The model", stock).templates, [])

    path = Path(template).expanduser()
    if path.is_file():
        try:
            return _from_text(template, path.read_text(encoding="utf-8-sig"), stock)
        except UnicodeError:
            raise InputError(f"The chat template {template} is not UTF-8 text. Save it as that.") from None
    if path.is_dir():
        other = tokenizer_in(path / "model" if (path / "model").is_dir() else path)  # A run has its model there.
        return _taken_from(template, getattr(other, "stock", None))
    if "/" in template:
        return _taken_from(template, _from_hub(template))
    raise InputError(f"There is no chat template {template!r}. Name {', '.join(_BUILT_IN)}, own, a file or a model.")


def _from_text(name: str, text: str, stock: Any) -> _Choice:
    if not text:
        raise _no_template(name)
    # A marker such as <|im_start|> is not added as a token if the model's present template already writes it, since the
    # model has learnt its present tokenization.
    new_markers = [marker for marker in _CONTROL_TOKEN.findall(text) if marker not in str(stock.chat_template)]
    return _choice({"default": text}, new_markers)


def _taken_from(name: str, stock: Any) -> _Choice:
    """Take the templates of transformers' tokenizer `stock`, with the special tokens that they write."""
    if stock is None or not stock.chat_template:
        raise _no_template(name)
    special_tokens = [token.content for token in stock.added_tokens_decoder.values() if token.special]
    return _choice(_templates_of(stock), special_tokens)


def _from_hub(repository: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(repository, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"There is no chat template {repository!r} on disk, and the Hub does not give it: {first_line(error)}."
        ) from error


def _choice(templates: Templates, candidates: Iterable[str]) -> _Choice:
    text = "".join(templates.values())
    return _Choice(templates, [token for token in dict.fromkeys(candidates) if token in text])


def _no_template(name: str) -> InputError:
    return InputError(f"{name} has no chat template. Name chatml, or a file.")


def _templates_of(stock: Any) -> Templates:
    templates = stock.chat_template
    return templates if isinstance(templates, dict) else {"default": templates or ""}


def _with_note(text: str, prompt: str) -> str:
    # Jinja drops a line end at the very end of a template. Before the note, it would be written.
    return _NOTE_AT_END.sub("", text).removesuffix("\n") + _NOTE.format(prompt)


def _with_template_files(files: Mapping[str, bytes], templates: Templates) -> dict[str, bytes]:
    """Return a tokenizer's files with these templates in place of any that they held."""
    files = {name: content for name, content in files.items() if "chat_template" not in name}
    config = json.loads(files.get(CONFIG, "{}"))
    if "chat_template" in config:
        del config["chat_template"]
        files[CONFIG] = json.dumps(config, indent=2).encode()
    for name, text in templates.items():
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        files[file] = text.encode()
    return files
