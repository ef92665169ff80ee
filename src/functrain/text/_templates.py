"""The chat templates that functrain can give a model, and the note by which a model remembers its prompt."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from functrain.errors import InputError
from functrain.text._tokenizer import HFTokenizer, Tokenizer, changed_copy, with_tokens

log = logging.getLogger("functrain")

_CONFIG = "tokenizer_config.json"

ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n"
)
ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"

# ChatML, with tools, calls and reasoning in the tags that Qwen's models use, since servers parse those.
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

# These two are what `data` makes of records that have a prompt of their own.
_OWN_PROMPT = r"""{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' -%}
{{- system + (PREAMBLE) -}}
{%- for turn in messages -%}
    {%- if turn.role == 'user' -%}{{- BEFORE + turn.content + AFTER -}}
    {%- elif turn.role == 'assistant' -%}{{- turn.content + eos_token -}}
    {%- endif -%}
{%- endfor -%}"""
# A chat gives a record's input under Alpaca's heading, and then gets the preamble that such a record was tuned with.
_LAST_QUESTION = "messages[-2 if messages[-1].role == 'assistant' and messages | length > 1 else -1].content"
_ALPACA_PREAMBLE = rf"{ALPACA_WITH_INPUT!r} if '\n\n### Input:\n' in {_LAST_QUESTION} else {ALPACA!r}"


def _own_prompt(preamble: str, before: str, after: str) -> str:
    """Fill in the template. The `preamble` is a Jinja expression, and the others are text."""
    return _OWN_PROMPT.replace("PREAMBLE", preamble).replace("BEFORE", repr(before)).replace("AFTER", repr(after))


_BUILT_IN = {
    "chatml": _CHATML,
    "alpaca": _own_prompt(_ALPACA_PREAMBLE, "### Instruction:\n", "\n\n### Response:"),
    "plain": _own_prompt("''", "", ""),
}
# As a comment it travels with the template, through every tool and into GGUF.
_NOTE, _NOTED = "{{# functrain prompt: {} #}}", re.compile(r"\{# functrain prompt: (\w+) #\}$")


def remembered_prompt(tokenizer: object) -> str | None:
    """`alpaca`, `plain` or `chat`, if the tokenizer was given its template by `with_template`."""
    template = tokenizer.stock.chat_template if isinstance(tokenizer, HFTokenizer) else None
    found = _NOTED.search(template.get("default", "") if isinstance(template, dict) else template or "")
    return found[1] if found else None


def with_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """A new tokenizer with this chat template, and with the control tokens that it needs."""
    found = changed_copy(tokenizer)
    templates, control = _named(name, found.stock)
    known = found.stock.get_vocab()
    if missing := [token for token in control if token not in known]:
        found = with_tokens(found, missing, special=not found.stock.split_special_tokens)  # or it would split them
        log.info(f"The chat template's {', '.join(missing)} are new to this model, until it is tuned with them.")
    note = _NOTE.format(name if name in ("alpaca", "plain") else "chat")
    # Jinja drops a template's last line end, which the note would keep.
    noted = {key: _NOTED.sub("", text).removesuffix("\n") + note for key, text in templates.items()}
    found.stock.chat_template = noted if noted.keys() != {"default"} else noted["default"]
    files = {file: content for file, content in found.files.items() if "chat_template" not in file}
    if "chat_template" in (config := json.loads(files.get(_CONFIG, "{}"))):
        files[_CONFIG] = json.dumps({k: v for k, v in config.items() if k != "chat_template"}, indent=2).encode()
    for key, text in noted.items():
        files["chat_template.jinja" if key == "default" else f"additional_chat_templates/{key}.jinja"] = text.encode()
    found.files = files
    return found


def _named(name: str, hf: Any) -> tuple[dict[str, str], list[str]]:
    """The templates, by transformers' names for them, and their control tokens."""
    file, control = Path(name).expanduser(), list[str]()
    found: str | dict[str, str] | None
    if name in _BUILT_IN:
        starts_with_bos = hf("a")["input_ids"][:1] == [hf.bos_token_id]
        found = "{{- bos_token -}}\n" + _BUILT_IN[name] if starts_with_bos else _BUILT_IN[name]
    elif name == "own":
        found = hf.chat_template
    elif file.is_file():
        try:
            found = file.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise InputError(f"The chat template {name} is not UTF-8 text. Save it as that.") from None
    elif "/" not in name and not file.is_dir():
        raise InputError(f"There is no chat template {name!r}. Name {', '.join(_BUILT_IN)}, own, a file or a model.")
    else:
        from functrain.io._load_tokenizer import load_tokenizer

        other = getattr(load_tokenizer(name), "stock", None)
        found = other and other.chat_template
        control = [added.content for added in other.added_tokens_decoder.values() if added.special] if other else []
    if not found:
        raise InputError(f"{'The model' if name == 'own' else name} has no chat template. Name chatml, or a file.")
    templates = found if isinstance(found, dict) else {"default": found}
    text = "".join(templates.values())
    if name in _BUILT_IN or (name != "own" and file.is_file()):
        # What the model's own template writes as plain text, it has learnt as that.
        control = [x for x in re.findall(r"<\|\w+\|>|<(?:start|end)_of_turn>", text) if x not in str(hf.chat_template)]
    return templates, [token for token in dict.fromkeys(control) if token in text]
