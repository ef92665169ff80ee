"""In a conversation, only the template may write control tokens. Where a user typed one, it is spelled as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# This marker is inserted into each control token that a user wrote. It is a lone surrogate, so no valid text contains
# it.
_BREAK = "\ud800"
# Users and models write these inside a turn, so they stay tokens there.
_TAG_WITHIN_A_TURN = re.compile(r"</?(think|tool_call|tool_response|tools)>")
# `_continuation` puts one of these before a text. For any text, at least one of them does not merge with it into one
# token.
_ANCHORS = ("\n", "0", "\ue000")


class Encoded(NamedTuple):
    ids: list[int]
    answers: list[range]
    """The ids at these places are targets."""


class Speller:
    """A `Speller` tokenizes with transformers, but treats control tokens as plain text where `literal` escaped them.

    A control token is a special token, or an added token that the chat template writes.
    """

    def __init__(self, hf: Any) -> None:
        self._hf = hf
        template = str(hf.chat_template)
        controls = []
        for token in hf.added_tokens_decoder.values():
            text = token.content
            # Some tokenizers have words, line ends and runs of spaces among their added tokens.
            marks_turns = text in template and not text.isalnum() and not text.isspace()
            if (token.special or marks_turns) and len(text) > 1 and not _TAG_WITHIN_A_TURN.fullmatch(text):
                controls.append(text)
        longest_first = sorted(controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def literal(self, value: Any) -> Any:
        """Escape the control tokens in a string, or in a list or mapping of strings, so `ids` reads them as text."""
        if isinstance(value, Mapping):
            return {self.literal(key): self.literal(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.literal(item) for item in value]
        while isinstance(value, str) and self._control.search(value):  # one control token may hold another
            value = self._control.sub(lambda token: token[0][0] + _BREAK + token[0][1:], value)
        return value

    def control_tokens(self, text: str) -> Iterator[re.Match[str]]:
        return self._control.finditer(text)

    def ids(self, text: str) -> list[int]:
        """Tokenize a text from its start, with no special tokens added."""
        first, *others = text.split(_BREAK)
        ids = self._encode(first)
        for part in others:
            ids += self._continuation(part)
        return ids

    def answer_ids(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        """Return the tokens that a model must write behind `prompt_ids` to spell `answer`."""
        together = self.ids(prompt + answer)
        if starts_with(together, prompt_ids):
            return together[len(prompt_ids) :]
        # Tokenized together, one token would span the end of the prompt and the start of the answer. A server never
        # gives the model such a token, so the answer is tokenized separately.
        return [token for part in answer.split(_BREAK) for token in self._continuation(part)]

    def without_end(self, answer: str, *ends: int | None) -> str:
        """Remove EOS and the tokens in `ends` from the end of an answer, which will get one end token of its own."""
        end_ids = [token for token in (self._hf.eos_token_id, *ends) if token is not None]
        for end in self._hf.convert_ids_to_tokens(end_ids):
            if answer.rstrip().endswith(end):
                return self.without_end(answer.rstrip().removesuffix(end), *ends)
        return answer

    def exchanges(self, start: list[int], pairs: Sequence[tuple[str, str]]) -> list[Encoded]:
        """Return the rows for prompts and answers that follow `start` with no template, each answer ended by EOS.

        An earlier answer gets an additional row if it is tokenized differently as part of a later prompt.
        """
        eos = self._hf.eos_token or ""
        whole = Encoded(list(start), [])
        further = []
        for number, (prompt, answer) in enumerate(pairs):
            # The text behind an EOS is tokenized without regard to what stands before that.
            context = eos if number else ""
            context_length = len(self.ids(context)) if context else 0
            prompt_text = context + self.literal(prompt)
            answer_text = self.literal(self.without_end(answer)) + eos
            prompt_ids = self.ids(prompt_text)
            answer_ids = self.answer_ids(prompt_text, prompt_ids, answer_text)

            as_answered = prompt_ids[context_length:] + answer_ids
            is_last = number == len(pairs) - 1
            as_history = as_answered if is_last else self.ids(prompt_text + answer_text)[context_length:]
            end = len(whole.ids) + len(as_answered)
            targets = [range(end - len(answer_ids), end)] if answer.strip() else []
            if as_history == as_answered:
                whole.answers.extend(targets)
            else:
                further.append(Encoded(whole.ids + as_answered, targets))
            whole.ids.extend(as_history)
        return [whole, *further]

    def _continuation(self, text: str) -> list[int]:
        """Tokenize text that follows other text. By itself, SentencePiece would put a space before it."""
        for anchor in _ANCHORS:
            anchor_ids = self._encode(anchor)
            ids = self._encode(anchor + text)
            if starts_with(ids, anchor_ids):
                return ids[len(anchor_ids) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return list(self._hf.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False))


def starts_with(ids: list[int], start: list[int]) -> bool:
    return ids[: len(start)] == start
