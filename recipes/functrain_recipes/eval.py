"""This command measures perplexity as the pruning papers do. On records it measures loss, ROUGE and exact match."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Count, Whole
from functrain_recipes.options import memory, records
from functrain_recipes.options.data import TextOptions, eval_shape, eval_windows, is_sampled
from functrain_recipes.options.model import RestoreOptions, ShardOptions


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions, ShardOptions, RestoreOptions):
    """Cut the text into windows of --length tokens (by default 512), and print their perplexity as JSON.

    On records it prints the loss of the reference answers. It also generates answers, and prints their ROUGE, their
    exact match, and the share that ended before --max-new-tokens.
    """

    windows: Count | None = None
    """Read only this many leading windows or records."""
    batch_size: Count | None = None
    """Rows in one forward pass. By default about a thousand tokens' worth of text, or 16 records."""
    rouge: bool = True
    """On records, generate answers and score them. --no-rouge gives the loss alone."""
    num_beams: Count = 1
    """The number of beams in the search for an answer. 1 is greedy decoding."""
    max_new_tokens: Count = 128
    min_new_tokens: Whole = 0
    answers: str | None = None
    """Write each prompt, answer and reference to this new JSONL file."""


def main(options: Options) -> dict[str, float]:
    text = options.text()
    on_records = not is_sampled(options.data) and ft.data.holds_records(text, ft.data.EVAL_SPLITS)
    rows = ft.data.read_records(text, ft.data.EVAL_SPLITS)[: options.windows] if on_records else []
    check(options, answering=bool(rows) and options.rouge)

    base = options.loader.load_for_inference()
    batch_size, length = eval_shape(options, base, options.batch_size)
    memory.announce_inference(options.loader, base, 1 if rows else batch_size, length)
    base = replace(base, params=ft.quant.rounded(base.model, base.params))  # once, and not in every forward pass

    figures = of_records(options, base, length, rows) if rows else of_text(options, base)
    print(json.dumps(results.for_json(figures)))
    return figures


def check(options: Options, answering: bool) -> None:
    """Raise now for what would otherwise fail after the answers are generated."""
    if answering:
        try:
            ft.evaluate.rouge([""], [""])  # it needs an extra package
        except ft.InputError as error:
            raise ft.InputError(f"--no-rouge gives the loss alone. {error}") from None
    if options.answers and not answering:
        raise ft.InputError("--answers has nothing to write: answers are generated only for ROUGE, on records.")
    if options.answers and (Path(options.answers).exists() or not Path(options.answers).parent.is_dir()):
        raise ft.InputError(f"--answers {options.answers} must be a new file in a folder that exists.")


def of_text(options: Options, base: ft.Bundle) -> dict[str, float]:
    windows = eval_windows(options, base, options.windows, options.batch_size, options.seed)
    # Reading all windows first shows any mistake before the evaluation, and gives the progress bar its total.
    return perplexity(base, windows if options.streaming else list(windows))


def of_records(options: Options, base: ft.Bundle, length: int, rows: list[ft.data.Record]) -> dict[str, float]:
    batch_size = options.batch_size or 16
    examples, counts = records.tokenized(rows, base, length)
    scores: dict[str, float] = {}
    if options.rouge:
        answers = ft.run.answer_records(
            base,
            rows,
            length=length,
            max_new_tokens=options.max_new_tokens,
            min_new_tokens=options.min_new_tokens,
            beams=options.num_beams,
            batch_size=batch_size,
            progress=True,
        )
        if options.answers:
            write_answers(Path(options.answers), answers)
        scores = ft.run.score_answers(answers)
    return perplexity(base, examples.batches(batch_size)) | counts | scores


def write_answers(file: Path, answers: list[ft.run.Answer]) -> None:
    rows = [{"prompt": answer.prompt, "answer": answer.text, "reference": answer.reference} for answer in answers]
    ft.parallel.once(file.write_text)("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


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
