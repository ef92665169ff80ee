"""A record is tokenized in the model's chat template. Without one, it gets the Alpaca prompt or a plain prompt."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from functrain.data._shapes import Record, exchanges
from functrain.errors import InputError
from functrain.text._chat import Encoded, is_target
from functrain.text._templates import remembered_prompt
from functrain.text._tokenizer import HFTokenizer, chat_of

# Ordinary text has fewer characters per token than this.
_CHARACTERS_A_TOKEN = 8
# Cutting a text can change the last few tokens before the cut, so this many extra tokens are kept.
_SPARE_TOKENS = 64


class RecordEncoder(Protocol):
    @property
    def eos(self) -> int | None: ...
    def encode(self, text: str, *, special: bool = False) -> list[int]: ...
    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> tuple[list[int], list[range]]: ...


class Question(NamedTuple):
    """A question holds a record's prompt, and the answer to compare a model's with."""

    prompt: list[int]
    answer: str
    end: int | None
    """This token ends an answer."""


def prompt_of(record: Record, tokenizer: RecordEncoder) -> str:
    """Say how the model is shown this record: in its `chat` template, or in the record's `alpaca` or `plain` prompt.

    A model that has a chat template is served with it, so the result is then `chat`. The exception is a template that
    is the built-in `alpaca` or `plain` one and matches the record's own prompt. For a record that is already tokenized,
    the result is `tokens`.
    """
    if record.tokens:
        return "tokens"
    if record.own_prompt and (not chat_of(tokenizer) or remembered_prompt(tokenizer) == record.own_prompt):
        return record.own_prompt
    return "chat"


def encoded(record: Record, tokenizer: RecordEncoder) -> list[Encoded]:
    """Return the whole record as one row, plus a row for each answer that cannot be a target in that first row."""
    if prompt_of(record, tokenizer) != "chat":
        return _without_template(record, tokenizer)
    chat = chat_of(tokenizer)
    with _naming(record):
        if chat is None:
            return [Encoded(*tokenizer.encode_chat(record.messages))]
        return chat.rows(record.messages, record.variables)


def _without_template(record: Record, tokenizer: RecordEncoder) -> list[Encoded]:
    start = tokenizer.encode("", special=True)
    if isinstance(tokenizer, HFTokenizer):
        return tokenizer.speller.exchanges(start, exchanges(record))
    row = Encoded(start, [])
    for prompt, answer in exchanges(record):
        row.ids.extend(tokenizer.encode(prompt))
        targets = tokenizer.encode(answer)
        if tokenizer.eos is not None and targets[-1:] != [tokenizer.eos]:
            targets.append(tokenizer.eos)
        if answer.strip():
            row.answers.append(range(len(row.ids), len(row.ids) + len(targets)))
        row.ids.extend(targets)
    return [row]


def question_of(record: Record, tokenizer: RecordEncoder) -> Question:
    """Return the record's last answer, with exactly the prompt tokens that precede it in training."""
    last = max(place for place, turn in enumerate(record.messages) if is_target(turn))
    content = record.messages[last]["content"]
    chat = chat_of(tokenizer)
    end: int | None
    if chat and prompt_of(record, tokenizer) == "chat":
        with _naming(record):
            prompt, targets = chat.last_answer(record.messages[: last + 1], record.variables)
        end = targets[-1]
    else:
        answers = [(row.ids, span) for row in encoded(record, tokenizer) for span in row.answers]
        ids, span = max(answers, key=lambda answer: answer[1].start)
        prompt = ids[: span.start]
        targets = ids[span.start : span.stop]
        ends_with_its_text = tokenizer.encode(content.strip())[-1:] == targets[-1:]
        end = targets[-1] if targets[-1] == tokenizer.eos or not ends_with_its_text else None

    # The reference is what the model is trained to write, which has any reasoning and tool calls too.
    hf = getattr(tokenizer, "stock", None)
    if hf is None:
        return Question(prompt, content, end)
    written = hf.decode(targets if end is None else targets[:-1], skip_special_tokens=True)
    return Question(prompt, content if written.strip() == content.strip() else written, end)


def with_input(record: Record, text: str) -> Record:
    """Return a copy of the record with its `input` replaced by `text`. The record must have an input."""
    asked = f"{record.instruction}\n\n{text}" if text.strip() else record.instruction
    messages = [*record.messages[:-2], {"role": "user", "content": asked}, record.messages[-1]]
    return record._replace(messages=messages, input=text)


def clipped(record: Record, tokenizer: RecordEncoder, length: int) -> Record:
    """Cut the middle out of any very long text in the record, without changing the record's first `length` tokens.

    A tokenizer needs about a hundred times its input in memory, which would be spent on tokens that no row keeps.
    """

    def clip(value: Any) -> Any:
        if isinstance(value, list):
            return [clip(item) for item in value]
        if isinstance(value, Mapping):
            return {key: clip(item) for key, item in value.items()}
        kept = _CHARACTERS_A_TOKEN * (length + _SPARE_TOKENS)
        while isinstance(value, str) and 2 * kept < len(value):
            if len(tokenizer.encode(value[:kept])) > length + _SPARE_TOKENS:
                return value[:kept] + value[-kept:]  # a template may look at the end, as for a closing tag
            kept *= 2
        return value

    clipped_record = record._replace(messages=clip(record.messages), variables=clip(record.variables), input="")
    if not record.input:
        return clipped_record
    clipped_record.messages[-2]["content"] = clip(record.instruction)
    return with_input(clipped_record, clip(record.input))


@contextmanager
def _naming(record: Record) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{record.place}: {error}") from error
