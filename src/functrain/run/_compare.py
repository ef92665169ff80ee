"""Several models against one reference, on the same windows: their sizes, and how much each has changed."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from functrain import evaluate, io, parallel
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.models import Bundle
from functrain.run._figures import sizes_of
from functrain.run._report import page_at, table, write_page
from functrain.run._size_plot import size_against_kl
from functrain.text._tokenizer import tokenizer_difference

_PROMPTS = 4
_PROMPT_TOKENS = 24
_ANSWER_TOKENS = 48

Model = Bundle | str | Path


def compare(
    reference: Model,
    *models: Model,
    windows: Sequence[Batch] | Callable[[Bundle], Sequence[Batch]],
    out: str | Path | None = None,
    prompts: Sequence[str] = (),
    revision: str | None = None,
    load: Callable[..., Bundle] = io.load,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Return a row for the reference, and then one for each of the models.

    A row has `model`, `bytes`, `parameters`, `perplexity`, `kl` and `top1_agreement`.
    A model is a bundle, or a name that `load` reads when its turn comes. `windows` are batches, or a function that
    makes them for the reference. `kl` is KL(reference || model) in nats a token. `out` is a page to write, with size
    against KL and the models' answers to `prompts`, which are by default the windows' openings. `revision` is the
    reference's.

    >>> base, windows = ft.load("tiny-llama"), [ft.losses.token_batch(torch.arange(18).view(2, 9))]
    >>> [row["kl"] > 0 for row in compare(base, ft.load("tiny-llama", key=1), windows=windows)]
    [False, True]
    """
    page = parallel.once(page_at)(out) if out else None
    labels = [_label(place, model) for place, model in enumerate((reference, *models))]
    base = reference if isinstance(reference, Bundle) else load(reference, revision=revision)
    batches = list(windows(base) if callable(windows) else windows)
    for label, model in zip(labels[1:], models, strict=True):  # before the long work, from configs and tokenizers
        _require_comparable(labels[0], base, label, model, batches, load)
    asked = _prompts(base, prompts, batches) if page else []
    base_weights = base.params | base.buffers
    judge = evaluate.Reference(base.model, base_weights, batches)

    figures = judge.compared(base.model, base_weights, progress=progress)
    rows = [_row(labels[0], reference, base, figures, revision)]
    answers = [_answers(base, asked)]
    for label, model in zip(labels[1:], models, strict=True):
        bundle = model if isinstance(model, Bundle) else load(model)
        figures = judge.compared(bundle.model, bundle.params | bundle.buffers, progress=progress)
        rows.append(_row(label, model, bundle, figures, None))
        answers.append(_answers(bundle, asked))
        del bundle  # before the next is loaded
    if page:
        parallel.once(_write)(page, rows, [io.tokenizer_of(base).decode(prompt) for prompt in asked], answers)
    return rows


def _label(place: int, model: Model) -> str:
    return f"model {place}" if isinstance(model, Bundle) else str(model)


def _row(label: str, model: Model, bundle: Bundle, figures: Mapping[str, Any], revision: str | None) -> dict[str, Any]:
    """Return a model's row. Its size is that of its files, if it has any."""
    sizes = sizes_of(bundle, None)
    file_bytes = None if isinstance(model, Bundle) else io.weight_bytes(model, revision)
    row = {"model": label, "bytes": file_bytes or sizes["bytes"], "parameters": sizes["parameters"]}
    return row | {name: figures[name] for name in ("perplexity", "kl", "top1_agreement")}


def _require_comparable(
    first: str, base: Bundle, label: str, model: Model, batches: Sequence[Batch], load: Callable[..., Bundle]
) -> None:
    other = model if isinstance(model, Bundle) else load(model, weights="shapes")
    difference = base.tokenizer and other.tokenizer and tokenizer_difference(base.tokenizer, other.tokenizer)
    if difference:
        raise InputError(f"{first} and {label} have different tokenizers, so they cannot be compared: {difference}.")
    for batch in batches:
        largest = int(batch["inputs"].max().maximum(batch["targets"].max()))
        if largest >= other.model.vocab:
            raise InputError(f"The text has the token id {largest}, and {label} has only {other.model.vocab:,} tokens.")
        length = batch["inputs"].shape[1]
        if length > (other.model.positions or math.inf):
            raise InputError(
                f"{label} has {other.model.positions} positions, and the windows {length + 1}. Lower `length`."
            )


def _prompts(base: Bundle, prompts: Sequence[str], batches: Sequence[Batch]) -> list[list[int]]:
    if base.tokenizer is None and not prompts:
        return []
    given = [io.tokenizer_of(base).encode(prompt, special=True) for prompt in prompts]
    rows = [row[:_PROMPT_TOKENS].tolist() for batch in batches for row in batch["inputs"]]
    return given or rows[:: math.ceil(len(rows) / _PROMPTS)]


def _answers(bundle: Bundle, prompts: list[list[int]]) -> list[str]:
    if not (prompts and bundle.tokenizer):
        return ["(This model has no tokenizer.)"] * len(prompts)
    room = min(_ANSWER_TOKENS, (bundle.model.positions or sys.maxsize) - max(map(len, prompts)))
    decode = bundle.tokenizer.decode
    written = evaluate.generate(bundle.model, bundle.params, prompts, max(1, room), stop=io.stop_tokens(bundle))
    return [decode(prompt + tokens)[len(decode(prompt)) :] for prompt, tokens in zip(prompts, written, strict=True)]


def _write(page: Path, rows: list[dict[str, Any]], prompts: list[str], answers: list[list[str]]) -> None:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    labels = [f"{place + 1}. {row['model']}" for place, row in enumerate(rows)]
    side_by_side = line("th", ["prompt", *labels])
    side_by_side += "".join(line("td", cells) for cells in zip(prompts, *answers, strict=True))
    by_label = dict(zip(labels, rows, strict=True))
    above = table(by_label, list(rows[0])[1:])
    plot = size_against_kl(by_label)
    below = f'<h2>Answers</h2><table class="answers">{side_by_side}</table>' if prompts else ""
    write_page(page, f"Compared with {rows[0]['model']}", above, [plot], below)
