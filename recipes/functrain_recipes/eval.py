"""Perplexity, as the pruning papers measure it; and on records, the answers' loss, ROUGE and exact match."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import functrain as ft
from functrain_recipes.common import loading, memory
from functrain_recipes.common.command import Command
from functrain_recipes.common.options import Count, ModelOptions, RestoreOptions, ShardOptions, TextOptions, Whole
from functrain_recipes.common.records import tokenized


@dataclass(frozen=True, kw_only=True)
class Options(ShardOptions, TextOptions, ModelOptions, RestoreOptions):
    """Cut the text into windows of --length tokens (by default 512), and print their perplexity as JSON.

    Records give the loss of their answers; and of the model's own, ROUGE, exact match and the share that ended."""

    windows: Count | None = None
    """Read only this many leading windows or records."""
    batch_size: Count | None = None
    """Rows in one forward pass. By default about a thousand tokens' worth of text, or 16 records."""
    rouge: bool = True
    """On records, generate answers and score them. --no-rouge gives the loss alone."""
    num_beams: Count = 1
    """1 is greedy."""
    max_new_tokens: Count = 128
    min_new_tokens: Whole = 0
    answers: str | None = None
    """Write each prompt, answer and reference to this new JSONL file."""


def main(options: Options) -> None:
    text = loading.text_of(options)
    on_records = not loading.is_own(options.data) and ft.data.holds_records(text, ft.data.EVAL_SPLITS)
    records = ft.data.read_records(text, ft.data.EVAL_SPLITS)[: options.windows] if on_records else None
    if records and options.rouge:
        try:
            ft.evaluate.rouge([""], [""])  # a missing package shows now, and not after the answers are written
        except ft.InputError as error:
            raise ft.InputError(f"--no-rouge gives the loss alone. {error}") from None
    if options.answers and not (records and options.rouge):
        raise ft.InputError("--answers has nothing to write: answers are generated only for ROUGE, on records.")
    if options.answers and (Path(options.answers).exists() or not Path(options.answers).parent.is_dir()):
        raise ft.InputError(f"--answers {options.answers} must be a new file in a folder that exists.")
    base = loading.load_for_inference(options, wrap=True)
    rows, length, _ = loading.eval_shape(options, base, options.windows, options.batch_size)
    memory.of_inference(options, base, 1 if records else rows, length)
    base = replace(base, params=ft.quant.rounded(base.model, base.params))  # once, and not in every forward pass
    found = of_records(options, base, length, records) if records else of_text(options, base)
    print(json.dumps({name: value if math.isfinite(value) else None for name, value in found.items()}))


def of_text(options: Options, base: ft.Bundle) -> dict[str, float]:
    windows = loading.eval_windows(options, base, options.windows, options.batch_size, options.seed)
    # Read whole, the text shows any mistake before the long work, and gives the bar its end.
    return perplexity(base, windows if options.streaming else list(windows))


def of_records(options: Options, base: ft.Bundle, length: int, records: list[ft.data.Record]) -> dict[str, float]:
    tokenizer, size = ft.io.tokenizer_of(base), options.batch_size or 16
    examples, found = tokenized(records, base, length)
    if not options.rouge:
        return perplexity(base, examples.batches(size)) | found
    if (room := min(length, base.decoder.positions - options.max_new_tokens)) < 1:
        raise ft.InputError(
            f"--max-new-tokens leaves none of the model's {base.decoder.positions} positions. Lower it."
        )
    asked = ft.data.questions(records, tokenizer, room=room)
    with ft.progress.bar("Answering", len(asked)) as advance:
        written = ft.evaluate.generate(
            base.decoder,
            base.params,
            [question.prompt for question in asked],
            options.max_new_tokens,
            stop={*ft.io.stop_tokens(base), *(question.end for question in asked if question.end is not None)},
            min_new_tokens=options.min_new_tokens,
            beams=options.num_beams,
            batch_size=size,
            on_done=advance,
        )
    rows = [
        {"prompt": tokenizer.decode(question.prompt), "answer": tokenizer.decode(tokens), "reference": question.answer}
        for question, tokens in zip(asked, written, strict=True)
    ]
    if options.answers:
        ft.parallel.once(Path(options.answers).write_text)(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )
    scores = ft.evaluate.rouge([row["answer"] for row in rows], [row["reference"] for row in rows])
    scores["exact_match"] = fmean(final(row["answer"]) == final(row["reference"]) for row in rows)
    scores["ended"] = fmean(len(tokens) < options.max_new_tokens for tokens in written)
    return perplexity(base, examples.batches(size)) | found | scores


def final(answer: str) -> str:
    """Without the reasoning before it, and the spaces around it."""
    return answer.rpartition("</think>")[2].strip()


def perplexity(base: ft.Bundle, batches: Iterable[ft.losses.Batch]) -> dict[str, float]:
    def shown() -> Iterator[ft.losses.Batch]:
        with ft.progress.bar("Evaluating", len(batches) if isinstance(batches, list) else None) as advance:
            for batch in batches:
                yield batch
                advance()

    return ft.evaluate.perplexity(base.model, base.params | base.buffers, shown())


ALIASES = {"--beam-size": "--num-beams", "--model-name-or-path": "--model", "--model-max-length": "--length"}

COMMAND = Command("eval", Options, main, ALIASES, example="--model runs/small --data test.txt --length 512")

if __name__ == "__main__":
    COMMAND.run()
