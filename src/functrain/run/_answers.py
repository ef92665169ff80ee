"""A model's answers to records, and their scores against the records' own answers."""

import sys
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from functrain import evaluate, io
from functrain.data import Record, questions
from functrain.errors import InputError
from functrain.models import Bundle
from functrain.progress import bar


class Answer(NamedTuple):
    """What a model wrote in reply to one record."""

    prompt: str
    text: str
    reference: str
    """The record's own answer."""
    ended: bool
    """Whether the model stopped by itself, before the limit on new tokens."""


def answer_records(
    bundle: Bundle,
    records: Sequence[Record],
    *,
    length: int | None = None,
    max_new_tokens: int = 128,
    min_new_tokens: int = 0,
    beams: int = 1,
    batch_size: int = 16,
    progress: bool = False,
) -> list[Answer]:
    """Generate the model's answer to the last turn of each of the `records`.

    A prompt is cut to `length` tokens, and always so that `max_new_tokens` more fit in the model's positions.
    `min_new_tokens`, `beams` and `batch_size` are as in `evaluate.generate`, and `progress` shows a bar.

    >>> with open("sums.jsonl", "w") as file:
    ...     print('{"prompt": "1 + 1 =", "completion": " 2"}', file=file)
    >>> records = ft.data.read_records("sums.jsonl")
    >>> [answer.reference.strip() for answer in answer_records(ft.load("tiny-llama"), records, max_new_tokens=2)]
    ['2']
    """
    tokenizer = io.tokenizer_of(bundle)
    positions = bundle.model.positions or sys.maxsize
    room = min(length or positions, positions - max_new_tokens)
    if room < 1:
        raise InputError(f"`max_new_tokens` leaves none of the model's {positions} positions. Lower it.")
    asked = questions(records, tokenizer, room=room)
    turn_ends = {question.end for question in asked if question.end is not None}
    with bar("Answering", len(asked), visible=progress) as advance:
        written = evaluate.generate(
            bundle.model,
            bundle.params,
            [question.prompt for question in asked],
            max_new_tokens,
            stop={*io.stop_tokens(bundle), *turn_ends},
            min_new_tokens=min_new_tokens,
            beams=beams,
            batch_size=batch_size,
            on_done=advance,
        )
    return [
        Answer(
            tokenizer.decode(question.prompt), tokenizer.decode(tokens), question.answer, len(tokens) < max_new_tokens
        )
        for question, tokens in zip(asked, written, strict=True)
    ]


def score_answers(answers: Sequence[Answer]) -> dict[str, float]:
    """Return the `evaluate.rouge` scores of the `answers`, and the shares that are an `exact_match` and that `ended`.

    An exact match ignores the reasoning up to `</think>`, and the spaces around the answer.

    >>> score_answers([Answer("1 + 1 =", "<think>Add.</think> 2", "2", True)])["exact_match"]
    1.0
    """
    scores = evaluate.rouge([answer.text for answer in answers], [answer.reference for answer in answers])
    scores["exact_match"] = fmean(_final(answer.text) == _final(answer.reference) for answer in answers)
    scores["ended"] = fmean(answer.ended for answer in answers)
    return scores


def _final(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()
