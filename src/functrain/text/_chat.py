"""Every conversation becomes tokens here, for training, scoring and chatting alike.

Each answer is preceded by the tokens of its generation prompt, exactly as a server would give them to the model.
"""

import json
import re
from bisect import bisect_left
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from functrain.errors import InputError, first_line
from functrain.text._speller import Encoded as Encoded
from functrain.text._speller import Speller, starts_with
from functrain.text._turns import STAND_IN, Turns, Variables, not_shown, opening, require_shown
from functrain.text._turns import is_target as is_target

_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPENS_REASONING = re.compile(r"<([\w:]*think\w*)>\s*$")
_FEW_ANSWERS = 8  # For up to so many answers, rendering each prompt in full is no slower than the shortcut.


class Answer(NamedTuple):
    prompt: list[int]
    """These are the tokens of the generation prompt."""
    targets: list[int]
    """These are the tokens that the model must generate after the prompt. The last one is an end token."""

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.targets

    @property
    def span(self) -> range:
        return range(len(self.prompt), len(self.prompt) + len(self.targets))


@dataclass(frozen=True)
class Chat:
    """A `Chat` renders conversations in a tokenizer's chat template, and finds the answers among their tokens."""

    hf: Any
    """This is transformers' tokenizer, which renders in its sandbox."""
    day: date | None = None
    """If this is set, the template uses it as today's date."""

    def rows(self, turns: Turns, variables: Variables) -> list[Encoded]:
        """Return the conversation as rows of tokens, in which every answer is a target unless it has `weight` 0.

        The first row is the whole conversation. An answer gets an additional row if the first row does not begin with
        that answer's generation prompt followed by the answer. For example, Qwen3's template drops the reasoning of an
        answer once later turns follow it.
        """
        turns, variables = self._literal(turns, variables)
        whole = self.speller.ids(self.rendered(turns, variables))
        require_shown(self.rendered, turns, variables)
        places = [place for place, turn in enumerate(turns) if is_target(turn)]
        return self._rows(turns, variables, whole, places, shortcut=len(places) > _FEW_ANSWERS)

    def whole(self, turns: Turns) -> Encoded:
        """Return the conversation as one row, or raise if it needs several."""
        whole, *further = self.rows(turns, {})
        if further:
            raise InputError(
                "In this chat template, no single row has each answer behind its generation prompt. "
                "Use tokenize_records, which gives such an answer a further row."
            )
        return whole

    def prompt(self, turns: Turns, variables: Variables) -> list[int]:
        """Return the tokens that ask the model for the next answer."""
        turns, variables = self._literal(turns, variables)
        require_shown(self.rendered, turns, variables, prompt=True)
        return self.speller.ids(self.rendered(turns, variables, prompt=True))

    def last_answer(self, turns: Turns, variables: Variables) -> Answer:
        """Return the answer that ends this conversation."""
        turns, variables = self._literal(turns, variables)
        require_shown(self.rendered, turns, variables)
        return self._answer(turns, variables)

    @cached_property
    def end_of_turn(self) -> int | None:
        """Return the token that ends a plain answer."""
        try:
            return self._answer([{"role": role, "content": "a"} for role in ("user", "assistant")], {}).targets[-1]
        except InputError:  # The template wants other turns. That is reported once a record is rendered.
            return None

    @property
    def own_tokens(self) -> set[int]:
        """Return the control tokens that the template writes."""
        template = str(self.hf.chat_template)
        added = self.hf.added_tokens_decoder
        return {token for token in added if added[token].content.strip() and added[token].content in template}

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.hf)

    def _literal(self, turns: Turns, variables: Variables) -> tuple[Turns, Variables]:
        """Escape any control tokens in the turns and variables, so that they are tokenized as plain text.

        An end token at the end of an answer is removed, since the template writes one itself.
        """
        trimmed = []
        for turn in turns:
            if turn["role"] == "assistant":
                turn = {**turn, "content": self.speller.without_end(turn["content"], self.end_of_turn)}
            trimmed.append(turn)
        return self.speller.literal(trimmed), self.speller.literal(variables)

    def rendered(self, turns: Turns, variables: Variables, prompt: bool = False) -> str:
        try:
            template = self.hf.get_chat_template(None, variables.get("tools"))
            if day := self.day:  # transformers lets no function into the sandbox, so the date goes in as text.
                template = _NOW.sub(lambda call: json.dumps(day.strftime(call[2])), template)
            settings = {"chat_template": template, "tokenize": False, "add_generation_prompt": prompt}
            return str(self.hf.apply_chat_template(list(turns), **{**variables, **settings}))
        except Exception as error:
            raise InputError(f"The chat template rejects it: {first_line(error)}.") from error

    def _rows(
        self, turns: Turns, variables: Variables, whole: list[int], places: list[int], shortcut: bool
    ) -> list[Encoded]:
        """Find each answer in the `whole` conversation's tokens, or else give it a further row.

        Rendering every generation prompt takes quadratic time. With the `shortcut`, each answer is located relative to
        the previous one. The last answer is always rendered in full as well. If the two results differ, the shortcut
        does not work for this template, and the search is repeated without it.
        """
        spans: list[range] = []
        further: list[Encoded] = []
        previous = None  # the place of the latest answer that the whole conversation shows
        for place in places:
            span = None
            if shortcut and previous is not None:
                span = self._next_span(turns, variables, whole, previous, place, spans[-1].stop)
            if span is None or place == places[-1]:
                answer = self._answer(turns[: place + 1], variables)
                exact = answer.span if starts_with(whole, answer.ids) else None
                if span is not None and span != exact:
                    return self._rows(turns, variables, whole, places, shortcut=False)
                if exact is None:
                    _add_row(further, answer)
                span = exact
            if span is not None:
                spans.append(span)
                previous = place
        return [Encoded(whole, spans), *further]

    def _next_span(
        self, turns: Turns, variables: Variables, whole: list[int], previous: int, place: int, start: int
    ) -> range | None:
        """Find the answer at `place` in the `whole` conversation, where the one at `previous` ends at `start`.

        `place` and `previous` are indices of turns, and `start` is a token position. Only the opening turns and the
        turns from `previous` to `place` are rendered. The result is None if `whole` does not continue with the
        resulting tokens.
        """
        first_turns = opening(turns)
        try:
            earlier = self._answer([*first_turns, turns[previous]], variables).ids
            later = self._answer([*first_turns, *turns[previous : place + 1]], variables)
        except InputError:
            return None
        added = later.ids[len(earlier) :]
        end = start + len(added)
        if starts_with(later.prompt, earlier) and whole[start:end] == added:
            return range(end - len(later.targets), end)
        return None

    def _answer(self, turns: Turns, variables: Variables) -> Answer:
        """Return the tokens of the last turn, and of the generation prompt that asks for it."""
        before = turns[:-1]
        text = self.rendered(turns, variables)
        # The body is the text that changes when the turn does, which holds also if the template trims or rewrites it.
        other = self.rendered([*before, {"role": "assistant", "content": STAND_IN}], variables)
        if text == other:
            raise not_shown(f"the answer in turn {len(turns)}")
        body_start = _shared_length(text, other)
        body_end = len(text) - _shared_length(text[::-1], other[::-1])

        prompt = self.rendered(before, variables, prompt=True) if before else text[:body_start]
        start = len(prompt) if text.startswith(prompt) else self._start_behind_last_turn(turns, variables, text)
        if start is None:
            start = _start_of_body(turns, text, body_start, prompt)
        answer = _with_reasoning_closed(prompt, self._through_end_token(text[start:], body_end - start))

        prompt_ids = self.speller.ids(prompt)
        return Answer(prompt_ids, self.speller.answer_ids(prompt, prompt_ids, answer))

    def _start_behind_last_turn(self, turns: Turns, variables: Variables, text: str) -> int | None:
        """Find where the answer starts in `text`, if that differs from the generation prompt only in earlier turns."""
        marked = [*turns[:-2], {**turns[-2], "content": STAND_IN}]
        prompt_tail = self.rendered(marked, variables, prompt=True).rpartition(STAND_IN)[2]
        text_tail = self.rendered([*marked, turns[-1]], variables).rpartition(STAND_IN)[2]
        answer = text_tail[len(prompt_tail) :]
        if text_tail.startswith(prompt_tail) and text.endswith(answer):
            return len(text) - len(answer)
        return None

    def _through_end_token(self, answer: str, body_end: int) -> str:
        """Cut `answer` after the first control token that follows its body, which ends at `body_end`.

        If there is no such token, EOS is appended to the body, so that the model learns to stop.
        """
        for token in self.speller.control_tokens(answer):
            if token.end() > body_end:
                return answer[: token.end()]
        if not self.hf.eos_token:
            raise InputError(
                "The chat template ends an answer with no control token and the tokenizer has no EOS, so the model "
                "could not learn to stop. Name another `chat_template`, such as chatml."
            )
        return answer[:body_end] + str(self.hf.eos_token)


def _add_row(rows: list[Encoded], answer: Answer) -> None:
    """Append a row for this answer. If its prompt begins with the whole previous row, the two rows are merged."""
    earlier = rows.pop().answers if rows and starts_with(answer.prompt, rows[-1].ids) else []
    rows.append(Encoded(answer.ids, [*earlier, answer.span]))


def _start_of_body(turns: Turns, text: str, body_start: int, prompt: str) -> int:
    """Find where the answer starts in `text`, if the generation prompt ends in something that `text` lacks."""
    tag = _OPENS_REASONING.search(prompt)
    if tag is None:
        if turns[-1].get("reasoning_content") or "</think>" in turns[-1]["content"]:
            raise InputError(
                f"Turn {len(turns)} has reasoning, for which the chat template's generation prompt leaves no room. "
                "Take it out, or turn thinking on in the record's chat_template_kwargs."
            )
        return body_start
    opening_tag, closing_tag = f"<{tag[1]}>", f"</{tag[1]}>"
    if text.startswith(opening_tag, body_start):  # The prompt has it already.
        return body_start + len(opening_tag)
    if text[:body_start].rstrip().endswith(closing_tag):  # This is how the template skips the reasoning.
        return text.rindex(closing_tag, 0, body_start)
    return body_start


def _with_reasoning_closed(prompt: str, answer: str) -> str:
    """If the prompt ends in an opening tag such as `<think>` and the answer never closes it, prepend the closing tag.

    Otherwise a server would take the whole answer for reasoning.
    """
    tag = _OPENS_REASONING.search(prompt)
    if tag is None or f"</{tag[1]}>" in answer:
        return answer
    return f"\n</{tag[1]}>\n\n{answer}"


def _shared_length(one: str, other: str) -> int:
    """Count the characters that both texts start with."""
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))
