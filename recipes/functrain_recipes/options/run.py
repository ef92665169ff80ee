"""The options of every command that writes a run folder: its sources of data, and what tells one run from another."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from tyro.conf import Suppress

import functrain as ft
from functrain_recipes.command_line.values import Count, StoredType, checked
from functrain_recipes.options.data import RecordSource, TextOptions, is_sampled, longest_row, weighted
from functrain_recipes.options.model import Loader, ShardOptions, is_fresh

log = logging.getLogger("functrain")


Options = TypeVar("Options", bound="RunOptions")
Outcome = TypeVar("Outcome")

# A run folder keeps the text that its model sampled in these files.
SAMPLED = "self.jsonl"
SAMPLED_TO_EVALUATE = "self-eval.jsonl"
MOST_HELD_OUT_RECORDS = 256

ADJUSTABLE = (
    "out",
    "stop_at",
    "dry_run",
    "config",
    "preset",
    "log_every",
    "eval_every",
    "save_every",
    "keep",
    "wandb",
    "wandb_project",
    "wandb_entity",
    "tensorboard",
    "device",
    "micro_batch_size",
    "remat",
    "compile",
    "export_dtype",
    "push_to_hub",
    "allow_dequantized",
    "shard",
    "ranks",
    "date",
    "commit",
    "data_commit",
)
"""These may change when a run resumes: none of them changes the trajectory by more than rounding."""

MOVABLE = (
    "model",
    "tokenizer",
    "data",
    "mix",
    "eval_data",
    "teacher",
    "init_from",
    "modelopt_restore_path",
    "gguf_like",
)
"""These options are paths. Their contents are fingerprinted, so the paths may change when a run resumes."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(TextOptions, ShardOptions):
    """These belong to every command that writes a run folder."""

    out: str
    """The run folder. The same command again resumes it."""
    batch_size: Count
    """Rows in one optimizer step, over all ranks."""
    mix: tuple[str, ...] = ()
    """More sources to mix in, which may also follow --data. Any source takes a weight, as in general.txt:0.2."""
    eval_data: str | None = None
    """The data to evaluate on. By default a held-out part of --data."""
    eval_split: str | None = None
    """The split to evaluate on, of --eval-data or else of --data."""
    eval_windows: Count | None = None
    """How many held-out rows an evaluation reads. By default up to 256 records, or 32 rows of text, or 16 if a row
    has more than 256 tokens."""
    export_dtype: StoredType | None = None
    """The type of the result's weights that are not quantized. By default it is the original model's type, or
    float32 if rounding to that type would undo some of the training."""
    allow_dequantized: bool = False
    """If no file can hold the model's quantized format, as with GPT-2, store its rounded weights at full size."""
    push_to_hub: str | None = None
    """Upload the result to this Hub repository at the end. A new one is private."""
    commit: Suppress[str | None] = None
    """This and `data_commit` are the Hub commits of the model and the data when the run began. It resumes from them."""
    data_commit: Suppress[str | None] = None
    config: str | None = None
    """Start from the options in a run's config.json."""
    preset: Literal["published"] | None = None
    """Start from the paper's settings, which need a large GPU."""
    dry_run: bool = False
    """Print the plan and the resolved options, from the model's config alone. It reads no weights."""

    @property
    def loader(self) -> Loader:
        return replace(super().loader, revision=self.commit or self.revision, dry_run=self.dry_run)

    def apply_to_process(self) -> None:
        """Make the settings that hold for the whole process, before anything is loaded. Most commands have none."""

    def text(self) -> ft.data.Text:
        """Return the data of --data, without the files of --eval-data."""
        if is_sampled(self.data):
            return self._sampled(SAMPLED)
        return self._without_eval_files(self._first_source())

    def eval_text(self) -> ft.data.Text | None:
        """Return the data to evaluate on. None means a held-out part of --data, also if --eval-data is the same."""
        if self.evaluates_on_samples():
            return self._sampled(SAMPLED_TO_EVALUATE)
        if self.eval_data and is_sampled(self.data):  # the options for reading text then apply to the other file
            samples = ft.data.Text(Path(self.out, SAMPLED), self.text_column, encoding=self.encoding)
            return samples.beside(self.eval_data, self.eval_split)
        if not (self.eval_data or self.eval_split):
            return None
        text = self._first_source()
        if self.eval_data in (None, text.path):
            evaluation = replace(text, split=self.eval_split)
        else:
            evaluation = text.beside(str(self.eval_data), self.eval_split)
        return None if text.is_same_as(evaluation) else evaluation

    def given_eval_text(self) -> ft.data.Text | None:
        """Return the `eval_text`, unless the model samples it."""
        return None if self.evaluates_on_samples() else self.eval_text()

    def evaluates_on_samples(self) -> bool:
        return is_sampled(self.eval_data or self.data)

    def mixed_texts(self) -> list[ft.data.Text]:
        """Return the data of --mix. It may be of any kind, so the options that name columns do not apply to it."""
        texts = []
        for source in self.mix:
            if is_sampled(source):
                texts.append(self._sampled(SAMPLED))
            else:
                text = ft.data.Text(weighted(source)[0], streaming=self.streaming, encoding=self.encoding)
                texts.append(self._without_eval_files(text))
        return texts

    def source_weights(self) -> list[float] | None:
        """Return the weight of each source in the data mixture, or None if no source has one."""
        weights = [weighted(source)[1] for source in (self.data, *self.mix)]
        if all(weight is None for weight in weights):
            return None
        return [1 if weight is None else weight for weight in weights]

    def held_out_rows(self, length: int) -> int:
        """Return the rows that an evaluation reads. Every command takes the same, so that their figures compare."""
        if self.eval_windows:
            return self.eval_windows
        if not self.evaluates_on_samples():
            evaluation = self.eval_text()
            text = evaluation or self.text()
            splits = ft.data.EVAL_SPLITS if evaluation else ("train",)
            if not (self.dry_run and text.is_on_hub) and ft.data.holds_records(text, splits):
                return MOST_HELD_OUT_RECORDS
        return 32 if length <= 256 else 16

    def record_sources(self) -> list[RecordSource]:
        sources = []
        if not is_sampled(self.data):
            sources.append(RecordSource(self.text(), ("train",)))
        if evaluation := self.given_eval_text():
            sources.append(RecordSource(evaluation, ft.data.EVAL_SPLITS))
        for name, text in zip(self.mix, self.mixed_texts(), strict=True):
            if not is_sampled(name):
                sources.append(RecordSource(text, ("train",)))
        return sources

    def longest_record(self, bundle: ft.Bundle) -> int | None:
        sources = self.record_sources()
        if self.dry_run:
            # A look at the first row of a Hub data set would download it.
            sources = [source for source in sources if not source.text.is_on_hub and source.holds_records()]
            if sources and bundle.tokenizer is None:  # a dry run loads none unless it is asked to
                bundle = self.loader.load(weights="shapes")
        return longest_row(sources, bundle)

    def _default_length(self, bundle: ft.Bundle, usual: int) -> int:
        if ft.run.first_options(self.out).get("length") == usual:
            return usual  # a run keeps the length that it began with
        return super()._default_length(bundle, usual)

    def _sampled(self, name: str) -> ft.data.Text:
        return ft.data.Text(Path(self.out, name), column="input_ids")  # its rows are windows of text, and no records

    def _first_source(self) -> ft.data.Text:
        return self._text_at(weighted(self.data)[0], self.data_commit or self.data_revision)

    def _without_eval_files(self, text: ft.data.Text) -> ft.data.Text:
        evaluation = self.given_eval_text()
        return text.apart_from(evaluation) if evaluation else text


def in_run_folder(main: Callable[[Options], Outcome]) -> Callable[[Options], Outcome]:
    """Decorate a recipe's `main`, so that it does the same whether a command or a program calls it.

    The options are checked, and get the run's date and Hub commits. The run folder is locked from the start, since a
    recipe may write there long before its first step.
    """

    @wraps(main)
    def run(options: Options) -> Outcome:
        options = checked(options)
        options.apply_to_process()
        options = _pinned(_dated(options))
        with nullcontext() if options.dry_run else ft.run.locked(options.out):
            return main(options)

    return run


def _dated(options: Options) -> Options:
    """Set --date, unless it is given, to the day on which the run began.

    A chat template that prints the date then gives the same data after midnight.
    """
    if options.date:
        return options
    first = ft.run.first_options(options.out)
    begun = first.get("date")
    if begun is None and first:  # it began before there was such an option
        begun = ft.run.read_config(Path(options.out, "config.json"))["options"].get("date")
    return replace(options, date=begun or ft.parallel.once(date.today)().isoformat())


def _pinned(options: Options) -> Options:
    """Set the Hub commits of the model and the data to those that the run began with, even if a branch has moved."""
    first = ft.run.first_options(options.out)

    def commit(name: str, same_source: bool, look_up: Callable[[], str | None]) -> str | None:
        if same_source and name in first:
            return cast("str | None", first[name])
        return None if options.dry_run else ft.parallel.once(look_up)()

    def data_commit() -> str | None:
        source = weighted(options.data)[0]
        on_hub = ft.data.Text(source, config=options.data_config, split=options.split).is_on_hub
        return ft.io.commit_of(source, options.data_revision, dataset=True) if on_hub else None

    model_commit = partial(ft.io.commit_of, options.model, options.revision)
    return replace(
        options,
        commit=commit("commit", first.get("model") == options.model, model_commit),
        data_commit=commit("data_commit", first.get("data") == options.data, data_commit),
    )


def identify(
    command: str,
    given: RunOptions,
    resolved: RunOptions,
    adjustable: Collection[str] = (),
    extensible: Collection[str] = ("steps", "epochs", "warmdown"),
    unspent: Collection[str] = (),
) -> ft.run.RunConfig:
    """Return the `RunConfig` that identifies this run. It raises if `--out` holds a different run."""
    options = asdict(resolved)
    derived = [name for name, value in asdict(given).items() if value != options[name]]
    extensible = [name for name in extensible if name != "warmdown" or name in derived]
    config = ft.run.RunConfig(
        options,
        command=command,
        adjustable=(*ADJUSTABLE, *adjustable),
        derived=derived,
        extensible=extensible,
        movable=MOVABLE,
        unspent=unspent,
    )
    ft.run.check_folder(resolved.out, config)
    return config


def checksum_of(role: str, name: str, bundle: ft.Bundle) -> dict[str, str]:
    """Return the fingerprint of every bit of the weights that were loaded as `name`."""
    if is_fresh(name):  # fresh weights follow from the seed, and differ between processors by rounding
        return {}
    with ft.progress.phase(f"Checking the weights of the {role}", routine=True):
        return {f"checksum of the {role}": ft.run.checksum(bundle.params)}


def mixed(options: RunOptions, data: ft.data.Data, bundle: ft.Bundle, length: int, **settings: Any) -> ft.data.Data:
    """Mix the sources of --mix into `data`, which is that of --data. `settings` go to `ft.data.prepare`."""
    if not options.mix:
        return data
    settings |= {"length": length, "seed": options.seed, "vocab": bundle.model.vocab, "eval_windows": 0}
    others = [ft.data.prepare(text, bundle.tokenizer, batch_size=1, **settings) for text in options.mixed_texts()]
    return ft.data.mix([data, *others], options.source_weights())


def sample_text(options: RunOptions, bundle: ft.Bundle, length: int, rows: int, *, anew: bool = False) -> None:
    """Have the model sample `rows` rows for --data self, and further rows to hold out.

    A resumed run reuses the rows in its folder, unless `anew` is set.
    """
    counts = {}
    if options.evaluates_on_samples():  # These come first, so that every command has them in the same places.
        counts[SAMPLED_TO_EVALUATE] = options.held_out_rows(length)
    if any(map(is_sampled, (options.data, *options.mix))):
        counts[SAMPLED] = rows + 1  # a training row ends with the first token of the next
    files: dict[str | Path, tuple[int, ft.random.Key | int]] = {}
    for name, count in counts.items():
        file = Path(options.out, name)
        if not anew and ft.run.first_options(options.out) and ft.parallel.once(Path.exists)(file):
            continue
        log.info(f"The model samples {count:,} rows of {length} tokens, which are kept in {file}.")
        files[file] = count, ft.random.fold_in(ft.random.key(options.seed), name)
    if files:
        ft.data.write_own_texts(bundle, files, length)
