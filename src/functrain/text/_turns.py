"""A chat template may silently leave out a part of a conversation. The checks here find that, and name the part."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from functrain.errors import InputError

Turn: TypeAlias = Mapping[str, Any]
Turns: TypeAlias = Sequence[Turn]
Variables: TypeAlias = Mapping[str, Any]
"""These are the variables that a chat template gets in addition to the turns, such as `tools`."""

STAND_IN = "\ud801"
"""This placeholder replaces a turn's content, to find where the template puts that content.

It is a lone surrogate, so no valid text contains it.
"""

_NUMBERED = "functrainturn{}x"

_View: TypeAlias = tuple[int, bool]
"""A view is one way to render a conversation: the number of leading turns, and whether to add a generation prompt."""


class Renderer(Protocol):
    def __call__(self, turns: Turns, variables: Variables, prompt: bool = False) -> str: ...


def is_target(turn: Turn) -> bool:
    """Tell whether this turn is trained on: an assistant's turn that is not empty, and whose weight is not 0."""
    has_content = turn["content"].strip() or turn.get("tool_calls") or turn.get("reasoning_content")
    return turn["role"] == "assistant" and bool(has_content) and turn.get("weight") != 0


def opening(turns: Turns) -> Turns:
    """Return the turns before the assistant first speaks."""
    first = next((place for place, turn in enumerate(turns) if turn["role"] == "assistant"), len(turns))
    return turns[:first]


def not_shown(part: str) -> InputError:
    example = "" if "documents" in part else ", such as chatml"
    return InputError(
        f"The chat template cannot show {part}. Take that out, or name a `chat_template` that can{example}."
    )


def require_shown(render: Renderer, turns: Turns, variables: Variables, *, prompt: bool = False) -> None:
    """Raise if the template leaves out a part of the conversation. With `prompt`, it is rendered for generation."""
    # Some templates show a part only in a generation prompt, as Mistral's does with the system prompt.
    views = [(len(turns), prompt)]
    if not prompt:
        views += [(place, True) for place in range(len(turns) - 1, 0, -1) if is_target(turns[place])]
    _require_variables(render, turns, variables, views)
    _require_contents(render, turns, variables, views)

    first_turns = opening(turns)
    last_assistant = len(first_turns)
    for place, turn in enumerate(turns):
        parts = _altered_copies(turn, is_trained_on=is_target(turn) and not prompt)
        for part, altered in parts.items():
            # Only the opening and the latest exchange are rendered, so that the time stays linear.
            context = [*first_turns[:place], *turns[last_assistant:place]]
            if render([*context, altered], variables) == render([*context, turn], variables):
                raise not_shown(f"{part} of turn {place + 1}")
        if turn["role"] == "assistant":
            last_assistant = place


def _require_variables(render: Renderer, turns: Turns, variables: Variables, views: list[_View]) -> None:
    for name in sorted(variables.keys() & {"tools", "documents"}):
        without = {**variables, name: None}
        if all(render(turns[:end], without, prompt) == render(turns[:end], variables, prompt) for end, prompt in views):
            raise not_shown(f"its {name}")


def _require_contents(render: Renderer, turns: Turns, variables: Variables, views: list[_View]) -> None:
    """Raise if the template leaves out the content of a turn that is not the assistant's.

    Each such content is replaced by a marker with the turn's number, so that one rendering checks all of them.
    """
    missing = {place for place, turn in enumerate(turns) if turn["role"] != "assistant" and turn["content"].strip()}
    numbered = list(turns)
    for place in missing:
        numbered[place] = {**turns[place], "content": _NUMBERED.format(place)}
    for end, prompt in views:
        text = render(numbered[:end], variables, prompt)
        missing -= {int(number) for number in re.findall(_NUMBERED.format(r"(\d+)"), text, re.IGNORECASE)}
        if not missing:
            return
    place = min(missing)
    raise not_shown(f"turn {place + 1}, of the role {turns[place]['role']}")


def _altered_copies(turn: Turn, is_trained_on: bool) -> dict[str, Turn]:
    """For each part of a turn beside its text, return the turn with that part changed or gone."""

    def without(name: str) -> Turn:
        return {key: value for key, value in turn.items() if key != name}

    altered: dict[str, Turn] = {}
    calls = turn.get("tool_calls") or ()
    if calls:
        altered["the tool calls"] = without("tool_calls")
    if len(calls) > 1:
        altered["the last of the tool calls"] = {**turn, "tool_calls": calls[:-1]}
    if calls and turn["content"].strip():
        altered["the text beside the tool calls"] = {**turn, "content": ""}

    thought, closing_tag, rest = turn["content"].partition("</think>")
    if turn.get("reasoning_content"):
        altered["the reasoning"] = without("reasoning_content")
    elif is_trained_on and closing_tag and thought.replace("<think>", "").strip():
        # If an added marker changes nothing, the template has dropped the reasoning.
        altered["the reasoning"] = {**turn, "content": thought + STAND_IN + closing_tag + rest}
    return altered
