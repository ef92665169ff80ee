"""The shapes of record that trainers take, each as one kind of conversation."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from functrain import limits
from functrain.data._documents import cell, match_column, require_text
from functrain.errors import InputError
from functrain.io.internal import ALPACA, ALPACA_WITH_INPUT

SHAPES = (
    "A record has messages; conversations; a prompt and a completion; a question and an answer; or an instruction, an "
    "output and perhaps an input. Map other names to these with `columns`"
)
LEADING = {"messages": "", "instruction": "output", "conversations": "", "prompt": "completion", "question": "answer"}
"""The column that tells each shape, and the one with its answer. The first that a row has decides."""
FIELDS = (*LEADING, "output", "completion", "answer", "input", "system", "history", "tools", "documents")

_SHAREGPT_ROLES = {
    "human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant", "observation": "tool",
    "function_response": "tool", "chatgpt": "assistant", "system": "system", "user": "user", "assistant": "assistant",
    "tool": "tool",
}  # fmt: skip
_WEIGHTS = ("weight", "train", "training")
_REASONING = ("reasoning_content", "reasoning", "thinking")
Row = Mapping[str, Any]


class Record(NamedTuple):
    """A conversation, whatever shape it was read from."""

    place: str
    messages: list[dict[str, Any]]
    """As transformers' chat templates take them. An answer with `weight` 0 is context alone."""
    variables: Mapping[str, Any] = {}
    """What else the template gets, such as `tools`."""
    own_prompt: Literal["alpaca", "plain"] | None = None
    """How it can be shown with no chat template."""
    input: str = ""
    """What follows the instruction in the last user's turn, and is the first to go if the record is too long."""

    @property
    def instruction(self) -> str:
        """The last user's turn, without the `input`."""
        said = next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), "")
        return str(said).removesuffix("\n\n" + self.input if self.input.strip() else "")

    @property
    def output(self) -> str:
        """The text of the last turn."""
        return str(self.messages[-1]["content"])

    def prompt(self, kept: int | None = None) -> str:
        """Its own prompt for the last answer, with the first `kept` characters of the input."""
        return "".join(text for text, _ in self._pieces(kept)[:-1])

    def _pieces(self, kept: int | None) -> list[tuple[str, bool]]:
        """Prompts and answers in turn. With one exchange and no system prompt, Stanford Alpaca's is byte for byte."""
        context, system = self.input[:kept], self.messages[0]["role"] == "system"
        asked = [turn["content"] for turn in self.messages[system:-2:2]] + [self.instruction]
        opening = f"{self.messages[0]['content']}\n\n" * system
        if self.own_prompt == "alpaca":
            asked[-1] += f"\n\n### Input:\n{context}" * bool(context.strip())
            asked = [f"### Instruction:\n{text}\n\n### Response:" for text in asked]
            opening += ALPACA_WITH_INPUT if context.strip() else ALPACA
        else:
            asked[-1] += f"\n\n{context}" * bool(context.strip())
        pairs = zip([opening + asked[0], *asked[1:]], self.messages[system + 1 :: 2], strict=True)
        return [piece for text, turn in pairs for piece in ((text, False), (turn["content"], True))]


def shape_of(row: Row) -> str | None:
    """The column that tells it."""
    return next((name for name in LEADING if _given(cell(row, name)) is not None), None)


def record_of(place: str, row: Row) -> Record:
    if (lead := shape_of(row)) is None:
        raise _lacking(place, row, "messages, prompt or instruction")
    _require_supervised(place, row)
    own_prompt, context = None, ""
    if not LEADING[lead]:
        turns = _turns(place, lead, cell(row, lead))
    elif isinstance(cell(row, lead), list):  # TRL's conversational prompt, whose own answers are no targets
        earlier = [x | {"weight": 0} if x["role"] == "assistant" else x for x in _turns(place, lead, cell(row, lead))]
        if (answer := cell(row, LEADING[lead])) is None:
            raise _lacking(place, row, LEADING[lead])
        turns = earlier + _turns(place, LEADING[lead], [_said("assistant", answer)] if type(answer) is str else answer)
    else:
        asked, answer = (_text(place, row, name) for name in (lead, LEADING[lead]))
        own_prompt = "alpaca" if lead == "instruction" else "plain"
        context = _text(place, row, "input", "")
        asked += f"\n\n{context}" * bool(context.strip())
        turns = [*_history(place, row), _said("user", asked), _said("assistant", answer)]
    own_system = turns[0]["role"] == "system"  # as in LLaMA-Factory, it wins over the column
    if (system := _text(place, row, "system", "")).strip() and not (own_system and turns[0]["content"].strip()):
        turns = [_said("system", system), *turns[own_system:]]
    variables = _variables(place, row, bare_tools=lead == "conversations")
    for text in (*(turn["content"] for turn in turns), json.dumps([turns, variables], ensure_ascii=False, default=str)):
        require_text(place, text)
    return Record(place, turns, variables, None if variables else own_prompt, context)  # type: ignore[arg-type]


def _said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _given(value: Any) -> Any:
    return None if isinstance(value, float) and value != value else value  # pandas writes NaN for an empty cell


def _lacking(place: str, row: Row, name: str) -> InputError:
    return InputError(f"{place}: it has no {name}, only {', '.join(k for k in row if row[k] is not None)}. {SHAPES}.")


def _text(place: str, row: Row, name: str, default: str | None = None) -> str:
    if (value := _given(cell(row, name))) is None and default is None:
        raise _lacking(place, row, name)
    if not isinstance(value := default if value is None else value, str):
        mend = "Put it in quotes, or in a workbook format the cell as text"
        raise InputError(f"{place}: its {name} is {type(value).__name__}, not a string. {mend}.")
    return value


def _parsed(place: str, name: str, value: Any) -> Any:
    """A cell holds a list or an object as JSON text, and so do OpenAI's arguments and LLaMA-Factory's tools."""
    if not isinstance(value := _given(value), str):
        return value
    return limits.parse_json(f"{name} in {place} as JSON", value.encode(errors="replace")) if value.strip() else None


def _listed(place: str, row: Row, name: str) -> Any:
    """An optional list. Plain text under that name is some other column."""
    value = cell(row, name)
    plain = isinstance(value, str) and not value.lstrip().startswith(("[", "{"))
    return [] if plain else _parsed(place, name, value) or []


def _require_supervised(place: str, row: Row) -> None:
    if media := match_column([name for name in ("images", "videos", "audios") if cell(row, name)], row):
        raise InputError(f"{place}: it has {media}, and these models read text alone. Leave such records out.")
    for name in ("kto_tag", "label") if cell(row, "completion") else ("kto_tag",):
        if cell(row, name) is False:
            raise InputError(f"{place}: its {name} marks a bad answer. Keep the good ones, with `where` {name}=true.")


def _history(place: str, row: Row) -> list[dict[str, Any]]:
    pairs = _listed(place, row, "history")
    if not isinstance(pairs, list) or any(type(x) is not list or [*map(type, x)] != [str, str] for x in pairs):
        raise InputError(f"{place}: history must be a list of pairs, each a question and its answer.")
    return [_said(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]


def _variables(place: str, row: Row, bare_tools: bool) -> dict[str, Any]:
    found = _parsed(place, "chat_template_kwargs", cell(row, "chat_template_kwargs")) or {}
    if not isinstance(found, dict):
        raise InputError(f"{place}: chat_template_kwargs must be an object.")
    for name in ("tools", "documents", "functions"):
        if listed := _listed(place, row, name):
            if not isinstance(listed, list):
                raise InputError(f"{place}: {name} must be a list of objects.")
            found = found | {name: [_object(place, name, entry) for entry in listed]}
    if "functions" in found:  # OpenAI's older name
        found["tools"], bare_tools = found.get("tools", []) + found.pop("functions"), True
    if bare_tools and "tools" in found:  # LLaMA-Factory lists the functions, and wraps them itself
        found["tools"] = [x if "function" in x else {"type": "function", "function": x} for x in found["tools"]]
    return found


def _object(place: str, name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value := _parsed(place, name, value), dict):
        raise InputError(f"{place}: {name} holds {type(value).__name__} where an object belongs.")
    return value


def _turns(place: str, name: str, value: Any) -> list[dict[str, Any]]:
    if not isinstance(turns := _parsed(place, name, value), list) or not turns:
        raise InputError(f"{place}: {name} must be a list of turns, each with a role and a content.")
    return [_turn(place, f"{name}[{number}]", turn) for number, turn in enumerate(turns)]


def _turn(place: str, name: str, given: Any) -> dict[str, Any]:
    turn = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    speaker, content = turn.pop("from", None), turn.pop("content", turn.pop("value", None))
    role = turn.pop("role", _SHAREGPT_ROLES.get(str(speaker).strip().lower()))
    if role is None and speaker is not None:
        raise InputError(f"{place}: {name} is from {speaker!r}, which is none of: {', '.join(_SHAREGPT_ROLES)}.")
    role = known if (known := str(role).strip().lower()) in _SHAREGPT_ROLES.values() else role
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if "function_call" in (speaker, role):
        role, calls, content = "assistant", content, None
    if calls := _parsed(place, name, calls):
        turn["tool_calls"] = [_call(place, name, call) for call in (calls if isinstance(calls, list) else [calls])]
    if isinstance(content, list):
        content = "".join(_text_part(place, name, part) for part in content)
    if reasoning := next(filter(None, [turn.pop(key, None) for key in _REASONING]), None):
        turn["reasoning_content"] = reasoning
    if not isinstance(role, str) or not isinstance("" if content is None and (calls or reasoning) else content, str):
        raise InputError(f"{place}: {name} needs a role and a content, both strings.")
    weights = [turn.pop(key) for key in _WEIGHTS if key in turn]
    if any(weight not in (0, 1) for weight in weights) or turn.get("train_detail"):
        raise InputError(f"{place}: {name} is to count in part. A turn has a weight of 1, or of 0 to be context alone.")
    return _said(role, content or "") | turn | ({"weight": 0} if 0 in weights and role == "assistant" else {})


def _text_part(place: str, name: str, part: Any) -> str:
    if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
        raise InputError(f"{place}: {name} has a part that is not text, and these models read text alone.")
    return str(part["text"])


def _call(place: str, name: str, given: Any) -> dict[str, Any]:
    """As transformers documents it, with the arguments as an object."""
    call = _object(place, name, given)
    call = call if "function" in call else {"type": "function", "function": call}
    if not isinstance((function := _object(place, name, call["function"])).get("name"), str):
        raise InputError(f"{place}: a tool call in {name} has no name.")
    arguments = _parsed(place, f"the arguments of {name}", function.get("arguments", function.get("parameters")))
    return call | {"function": {"name": function["name"], "arguments": {} if arguments is None else arguments}}
