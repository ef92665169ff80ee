"""Instruction data comes in many shapes, such as Alpaca's and ShareGPT's. This module reads each into a `Record`."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from functrain import limits
from functrain.data._documents import Document, cell, document_of, is_nan, match_column, require_readable, require_text
from functrain.errors import InputError
from functrain.text._templates import ALPACA, ALPACA_WITH_INPUT

SHAPES = (
    "A record has messages; conversations; a prompt and a completion; a question and an answer; or an instruction, an "
    "output and perhaps an input. Map other names to these with `columns`"
)
LEADING = {"messages": "", "instruction": "output", "conversations": "", "prompt": "completion", "question": "answer"}
"""This maps the column that identifies each record shape to the column of its answer, or "" if it needs none.

If a row has several of these columns, the first in this order decides its shape.
"""
FIELDS = (*LEADING, "output", "completion", "answer", "input", "system", "history", "tools", "documents")

_OTHER_NAMES = {
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "bot", "function_call"),
    "system": ("developer",),
    "tool": ("observation", "function", "function_response", "ipython"),
}
"""Other formats have these names for the roles that chat templates know."""
_ROLES = {name: role for role, names in _OTHER_NAMES.items() for name in names} | {role: role for role in _OTHER_NAMES}
_WEIGHTS = ("weight", "train", "training")
_REASONING = ("reasoning_content", "reasoning", "thinking")
Row = Mapping[str, Any]


class Record(NamedTuple):
    """A record is a conversation, whatever shape it was read from."""

    place: str
    messages: list[dict[str, Any]]
    """These are in the format of transformers' chat templates. An answer with `weight` 0 is context, not a target."""
    variables: Mapping[str, Any] = {}
    """These are extra variables for the chat template, such as `tools`."""
    own_prompt: Literal["alpaca", "plain"] | None = None
    """The record is shown in this prompt if there is no chat template."""
    input: str = ""
    """This text follows the instruction in the last user turn. It is truncated first if the record is too long."""
    tokens: Document | None = None
    """A record that is tokenized already has its `input_ids` and `labels` here, and no messages."""

    @property
    def instruction(self) -> str:
        """Return the last user's turn, without the `input`."""
        question = str(next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), ""))
        return question.removesuffix(f"\n\n{self.input}") if self.input.strip() else question

    @property
    def output(self) -> str:
        """Return the text of the last turn."""
        return str(self.messages[-1]["content"])

    def prompt(self, kept: int | None = None) -> str:
        """Return the text before the last answer, with no chat template and `kept` characters of the input."""
        *earlier, (last_prompt, _) = exchanges(self, kept)
        return "".join(prompt + answer for prompt, answer in earlier) + last_prompt


def exchanges(record: Record, kept: int | None = None) -> list[tuple[str, str]]:
    """Return each prompt with its answer. With one exchange and no system prompt, the text is Stanford Alpaca's."""
    contents = [turn["content"] for turn in record.messages]
    opening = f"{contents.pop(0)}\n\n" if record.messages[0]["role"] == "system" else ""
    prompts = [*contents[:-2:2], record.instruction]
    answers = contents[1::2]
    context = record.input[:kept]
    is_alpaca = record.own_prompt == "alpaca"
    if context.strip():
        prompts[-1] += f"\n\n### Input:\n{context}" if is_alpaca else f"\n\n{context}"
    if is_alpaca:
        prompts = [f"### Instruction:\n{prompt}\n\n### Response:" for prompt in prompts]
        opening += ALPACA_WITH_INPUT if context.strip() else ALPACA
    prompts[0] = opening + prompts[0]
    return list(zip(prompts, answers, strict=True))


def shape_of(row: Row) -> str | None:
    """Return the column that tells the row's shape."""
    return next((name for name in LEADING if _given(cell(row, name)) is not None), None)


def is_preference_pair(row: Row) -> bool:
    return all(_given(cell(row, name)) is not None for name in ("chosen", "rejected"))


def is_tokenized(row: Row) -> bool:
    return all(_given(cell(row, name)) is not None for name in ("input_ids", "labels"))


def record_of(place: str, row: Row) -> Record:
    shape = shape_of(row)
    if shape is None and is_tokenized(row):
        return Record(place, [], tokens=document_of(row, "input_ids", place))
    _require_supervised(place, row, shape)
    if shape is None:
        raise _lacking(place, row, "messages, prompt or instruction")

    own_prompt: Literal["alpaca", "plain"] | None = None
    context = ""
    if not LEADING[shape]:
        turns = _turns(place, shape, cell(row, shape))
    elif isinstance(cell(row, shape), list):
        turns = _conversational_prompt(place, row, shape)
    else:
        own_prompt = "alpaca" if shape == "instruction" else "plain"
        question = _text(place, row, shape)
        answer = _text(place, row, LEADING[shape])
        context = _text(place, row, "input", "") or _text(place, row, "context", "")  # as Dolly and SQuAD call it
        if context.strip():
            question += f"\n\n{context}"
        turns = [*_history(place, row), _message("user", question), _message("assistant", answer)]
    if turns[-1]["role"] == "user" and cell(row, "chosen"):
        raise _preference_tuning(place)

    turns = _with_system(turns, _text(place, row, "system", ""))
    variables = _variables(place, row, bare_tools=shape == "conversations")
    for turn in turns:
        require_text(place, turn["content"])
    require_text(place, json.dumps([turns, variables], ensure_ascii=False, default=str))
    return Record(place, turns, variables, None if variables else own_prompt, context)


def _conversational_prompt(place: str, row: Row, shape: str) -> list[dict[str, Any]]:
    """Read a record in TRL's format, whose prompt is a list of turns. Answers inside the prompt are not targets."""
    prompt = _turns(place, shape, cell(row, shape))
    prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    answer = cell(row, LEADING[shape])
    if answer is None:
        raise _lacking(place, row, LEADING[shape])
    if isinstance(answer, str):
        return [*prompt, _message("assistant", answer)]
    return prompt + _turns(place, LEADING[shape], answer)


def _with_system(turns: list[dict[str, Any]], system: str) -> list[dict[str, Any]]:
    """Put the `system` column first, unless the turns start with a non-empty system turn, as in LLaMA-Factory."""
    has_system_turn = turns[0]["role"] == "system"
    if not system.strip() or (has_system_turn and turns[0]["content"].strip()):
        return turns
    return [_message("system", system), *(turns[1:] if has_system_turn else turns)]


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _given(value: Any) -> Any:
    return None if is_nan(value) else value


def _lacking(place: str, row: Row, name: str) -> InputError:
    filled = [column for column, value in row.items() if value is not None]
    return InputError(f"{place}: it has no {name}, only {', '.join(filled)}. {SHAPES}.")


def _text(place: str, row: Row, name: str, default: str | None = None) -> str:
    value = _given(cell(row, name))
    if value is None:
        if default is None:
            raise _lacking(place, row, name)
        return default
    require_readable(place, name, value)
    if not isinstance(value, str):
        advice = "Put it in quotes, or in a workbook format the cell as text"
        raise InputError(f"{place}: its {name} is {type(value).__name__}, not a string. {advice}.")
    return value


def _parsed(place: str, name: str, value: Any) -> Any:
    """Parse `value` as JSON if it is a string, and return any other value as it is.

    Table cells hold lists and objects as JSON text, and so do OpenAI's arguments and LLaMA-Factory's tools.
    """
    value = _given(value)
    require_readable(place, name, value)
    if not isinstance(value, str):
        return value
    return limits.parse_json(f"{name} in {place} as JSON", value.encode(errors="replace")) if value.strip() else None


def _listed(place: str, row: Row, name: str) -> Any:
    """Return an optional list. If the cell holds plain text, the column means something else, and is passed over."""
    value = cell(row, name)
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return []
    return _parsed(place, name, value) or []


def _preference_tuning(place: str) -> InputError:
    return InputError(
        f"{place}: its answers are chosen and rejected, and preference tuning is not offered. To train on the chosen "
        "answers alone, give `columns` prompt=COLUMN completion=chosen, with the column that holds the prompt."
    )


def _require_supervised(place: str, row: Row, shape: str | None) -> None:
    lacks_answer = shape is None or (LEADING[shape] and _given(cell(row, LEADING[shape])) is None)
    if lacks_answer and is_preference_pair(row):
        raise _preference_tuning(place)
    if media := match_column([name for name in ("images", "videos", "audios") if cell(row, name)], row):
        raise InputError(f"{place}: it has {media}, and these models read text alone. Leave such records out.")
    verdict_columns = ("kto_tag", "label") if cell(row, "completion") else ("kto_tag",)
    for name in verdict_columns:
        if cell(row, name) is False:
            raise InputError(f"{place}: its {name} marks a bad answer. Keep the good ones, with `where` {name}=true.")


def _history(place: str, row: Row) -> list[dict[str, Any]]:
    pairs = _listed(place, row, "history")
    if not isinstance(pairs, list) or not all(map(_is_pair_of_texts, pairs)):
        raise InputError(f"{place}: history must be a list of pairs, each a question and its answer.")
    turns = []
    for question, answer in pairs:
        turns += [_message("user", question), _message("assistant", answer)]
    return turns


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _variables(place: str, row: Row, bare_tools: bool) -> dict[str, Any]:
    """Return the chat template's extra variables. With `bare_tools`, tools may lack OpenAI's wrapper object."""
    given = _parsed(place, "chat_template_kwargs", cell(row, "chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise InputError(f"{place}: chat_template_kwargs must be an object.")
    variables = dict(given)
    for name in ("tools", "documents", "functions"):
        if entries := _listed(place, row, name):
            if not isinstance(entries, list):
                raise InputError(f"{place}: {name} must be a list of objects.")
            variables[name] = [_object(place, name, entry) for entry in entries]
    if "functions" in variables:  # This is OpenAI's older name.
        variables["tools"] = variables.get("tools", []) + variables.pop("functions")
        bare_tools = True
    if bare_tools and "tools" in variables:  # LLaMA-Factory lists the functions, and wraps them itself.
        variables["tools"] = [_wrapped(tool) for tool in variables["tools"]]
    return variables


def _wrapped(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a tool or a call in OpenAI's form, which has the function one level down."""
    return entry if "function" in entry else {"type": "function", "function": entry}


def _object(place: str, name: str, value: Any) -> dict[str, Any]:
    parsed = _parsed(place, name, value)
    if not isinstance(parsed, dict):
        raise InputError(f"{place}: {name} holds {type(parsed).__name__} where an object belongs.")
    return parsed


def _turns(place: str, name: str, value: Any) -> list[dict[str, Any]]:
    turns = _parsed(place, name, value)
    if not isinstance(turns, list) or not turns:
        raise InputError(f"{place}: {name} must be a list of turns, each with a role and a content.")
    return [_turn(place, f"{name}[{number}]", turn) for number, turn in enumerate(turns)]


def _turn(place: str, name: str, given: Any) -> dict[str, Any]:
    """Read one turn, in OpenAI's form or in ShareGPT's. Keys that neither has are kept for the template."""
    malformed = InputError(f"{place}: {name} needs a role and a content, both strings.")
    if not isinstance(given, Mapping):
        raise malformed
    turn = {key: value for key, value in given.items() if value is not None}
    speaker = turn.pop("role", turn.pop("from", None))
    if not isinstance(speaker, str):
        raise malformed
    role = _ROLES.get(speaker.strip().lower())
    if role is None:
        raise InputError(f"{place}: {name} is from {speaker!r}, which is none of: {', '.join(_ROLES)}.")

    content = turn.pop("content", turn.pop("value", None))
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if speaker.strip().lower() == "function_call":
        calls = content
        content = None
    calls = _parsed(place, name, calls)
    if calls:
        turn["tool_calls"] = [_call(place, name, call) for call in (calls if isinstance(calls, list) else [calls])]
    reasoning = next(filter(None, [turn.pop(key, None) for key in _REASONING]), None)
    if reasoning:
        turn["reasoning_content"] = reasoning

    if isinstance(content, list):
        content = "".join(_text_part(place, name, part) for part in content)
    elif content is None and (calls or reasoning):
        content = ""
    if not isinstance(content, str):
        raise malformed

    weights = [turn.pop(key) for key in _WEIGHTS if key in turn]
    if any(weight not in (0, 1) for weight in weights) or turn.get("train_detail"):
        raise InputError(f"{place}: {name} is to count in part. A turn has a weight of 1, or of 0 to be context alone.")
    if 0 in weights and role == "assistant":
        turn["weight"] = 0
    return _message(role, content) | turn


def _text_part(place: str, name: str, part: Any) -> str:
    if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
        raise InputError(f"{place}: {name} has a part that is not text, and these models read text alone.")
    return str(part["text"])


def _call(place: str, name: str, given: Any) -> dict[str, Any]:
    """Return a tool call as transformers documents it, with the arguments as an object."""
    call = _wrapped(_object(place, name, given))
    function = _object(place, name, call["function"])
    if not isinstance(function.get("name"), str):
        raise InputError(f"{place}: a tool call in {name} has no name.")
    arguments = _parsed(place, f"the arguments of {name}", function.get("arguments", function.get("parameters")))
    return call | {"function": {"name": function["name"], "arguments": {} if arguments is None else arguments}}
