"""Tuning with masks and quantizers held, after the weight-sparsity example of NVIDIA's Model Optimizer."""

from __future__ import annotations

import logging
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import functrain as ft
from functrain_recipes.command_line import results, trainer_flags
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.messages import TextOnly
from functrain_recipes.command_line.values import Amount, Count, Range, Whole
from functrain_recipes.options import compression, fitting, lora, memory, optimizing, plans, records, training
from functrain_recipes.options.compression import CompressOptions
from functrain_recipes.options.data import is_sampled, longest_row
from functrain_recipes.options.lora import LoraOptions
from functrain_recipes.options.run import identify, in_run_folder, sample_text
from functrain_recipes.options.training import TrainOptions

log = logging.getLogger("functrain")


MOST_SAMPLED_ROWS = 64
"""The most rows that the model samples for a mixture with `self`."""
USUAL_LENGTH = 512
"""The tokens in a window of text. Longer records raise it."""
_SHOWN_WITHIN = 100  # records


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions, CompressOptions, LoraOptions):
    """Tune on records, with the loss on the answers alone, or on text. Any sparsity and quantization are held.

    With --sparse-fmt, --pattern or --quant-cfg it compresses first, calibrating on the training data."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, or a GGUF file."""
    data: str = ""
    """Records (messages, ShareGPT, prompt and completion, Alpaca, or input_ids with labels), or text: a file, a folder
    or a Hub id."""
    out: str = trainer_flags.OUT
    """The run folder. The same command again resumes it."""
    epochs: Amount = 3
    """Passes over the data."""
    steps: Whole = 0
    """Optimizer steps, in place of --epochs."""
    batch_size: Count = trainer_flags.BATCH_SIZE
    """Records, or windows of text, in one optimizer step."""
    eval_batch_size: Count | None = None
    """Rows in one forward pass of an evaluation. By default a micro-batch."""
    eval_every: Count | None = None
    """Steps between evaluations. By default a fifth of the steps, or with --no-keep-best only before and after
    training."""
    keep_best: bool = True
    """Return the weights with the lowest validation loss, which may be those at the start, and not the last ones."""
    each_epoch: tuple[Literal["eval", "save"], ...] = ()
    """Evaluate or save after each epoch, in place of --eval-every or --save-every."""
    warmup_ratio: Annotated[float, Range(0, 1, closed=True)] | None = None
    """The share of the steps with a rising learning rate, unless --warmup is given."""
    add_tokens: tuple[str, ...] = ()
    """Tokens to add to the vocabulary. Their embeddings start as the mean of the existing ones. This option implies
    --train-embeddings."""
    tf32: bool = False
    """Let fp32 matmuls on a GPU use TensorFloat-32."""
    cache_dir: str | None = None
    """Where downloads from the Hub go."""

    def apply_to_process(self) -> None:
        if self.cache_dir:  # huggingface_hub reads its folders once, when it is imported
            os.environ["HF_HUB_CACHE"] = os.environ["HF_DATASETS_CACHE"] = self.cache_dir
        if self.tf32:
            import torch

            torch.backends.cuda.matmul.allow_tf32 = True


ADJUSTABLE = ("eval_batch_size", "each_epoch", "tf32", "cache_dir")

PUBLISHED = {
    "model": "meta-llama/Llama-2-7b-hf",
    "lr": 2e-5,
    "weight_decay": 0.1,
    "epochs": 3,
    "length": 1024,
    "warmup": 0,
    "keep_best": False,
}


@in_run_folder
def main(given: Options) -> ft.run.Result | None:
    if not given.data or is_sampled(given.data):
        raise ft.InputError("finetune needs records or text to train on. Name their file with --data.")
    compression.check(given)
    lora.check(given)
    read = read_records(given)
    base = given.loader.load(weights="shapes" if given.dry_run else "stored")
    lora.require_matrices(given, base)
    if given.add_tokens:
        base = base.with_tokens(given.add_tokens)
    options = compression.resolve(given, base, "dense")
    length = choose_length(given, base)
    options = replace(options, length=length, eval_windows=options.held_out_rows(length))
    if given.dry_run:
        show_plan(given, options, base, read)
        return None

    # The steps depend on the size of the data, so that is loaded before the options are complete.
    prompts = prompts_in_use(options, base, read)
    require_same_sources(given)
    sampled_rows = min(len(read.training), MOST_SAMPLED_ROWS) if read else MOST_SAMPLED_ROWS
    sample_text(options, base, length, sampled_rows)
    data, counts = load_data(options, base, read)
    options = resolve(options, base, data.rows or 0)
    config = identify("finetune", given, options, ADJUSTABLE)
    base = compression.with_format(options, remembering(prompts, base))
    run = fitting.prepare(options, config, base, data=data)
    options, run = with_safe_lr(given, options, base, run)

    stage = assess = None
    if compression.asked_for(options):
        base = compressed(options, base, run)
        stage = ft.run.Stage(2, last=True, own_folder=False)
        assess = fitting.assessment(options, data.held_out)

    frozen_as_loaded = base.frozen
    base = lora.trainable(options, base, key=options.seed, in_template="chat" in prompts)
    restored = bool(options.modelopt_restore_path)
    adapter_base = lora.adapter_base(options.model, base, restored=restored) if options.lora_rank else None
    step = run.on(base).step(options, base, optimizing.make_optimizer(options))
    frozen_in_training = base.frozen
    base = replace(base, frozen=frozen_as_loaded)  # what this run leaves alone is not frozen for the next one
    result = run.fit(
        options,
        base,
        step,
        stage,
        facts=counts,
        keep_best=options.keep_best,
        assess=assess,
        untrained=partial(with_original_settings, options),
    )

    if result.finished and options.modelopt_restore_path:
        file = Path(options.out, "finetuned_modelopt_state.pth")
        ft.io.save_modelopt(file, base.at(result.state), like=options.modelopt_restore_path, dtype=options.export_dtype)
    if result.finished and adapter_base and not results.learnt_nothing(result.summary):
        tuned = replace(base.at(result.state), frozen=frozen_in_training)
        revision = options.commit if options.revision else None
        ft.io.save_adapter(Path(options.out, "adapter"), tuned, adapter_base, revision=revision)
    both = bool(options.pattern and options.quant_cfg)
    removal = results.Removal(could_sample=False, trains=True, sparse_and_quantized=both) if stage else None
    results.conclude(options.out, result.summary, push_to_hub=options.push_to_hub, removal=removal)
    return result


def with_original_settings(options: Options, untrained: ft.Bundle) -> ft.Bundle:
    """Undo --chat-template and --add-tokens, in a model whose best weights are those from before training."""
    original = replace(options.loader, chat_template=None).load_paged()
    return ft.run.with_original_settings(untrained, original)


def require_same_sources(given: Options) -> None:
    """Raise if --out holds a run with other data sources, before the model samples text into that folder.

    The full check of the options must wait, since some options depend on the sampled text.
    """
    sources = {"mix": given.mix, "eval_data": given.eval_data}
    ft.run.check_folder(given.out, ft.run.RunConfig(sources, command="finetune", movable=sources))


def with_safe_lr(given: Options, options: Options, base: ft.Bundle, run: fitting.Run) -> tuple[Options, fitting.Run]:
    """Try a default learning rate on what will be trained, and lower it if it harms the model."""
    trained = lora.trainable(options, base, key=options.seed)
    options, tried = fitting.back_off(given, options, trained, run.on(trained))
    return options, replace(run, config=tried.config)


def read_records(options: Options) -> records.Records | None:
    """Return the records of --data, or None if that is text."""
    if not ft.data.holds_records(options.text()):
        if options.streaming and (not options.steps or options.each_epoch):
            raise ft.InputError("A stream has no epochs. Give --steps and no --each-epoch, or leave out --streaming.")
        return None
    if not options.pack:
        log.warning("--no-pack has no effect on records.")
    if options.max_token_share:
        log.warning("--max-token-share has no effect on records.")
    return records.read(options)


def choose_length(options: Options, base: ft.Bundle) -> int:
    """Return --length, or else a length that truncates no record."""
    if options.length:
        return options.choose_length(base, USUAL_LENGTH)
    longest = longest_row(options.record_sources(), base) or 0
    return max(longest, min(USUAL_LENGTH, base.model.positions or USUAL_LENGTH))


def load_data(options: Options, base: ft.Bundle, read: records.Records | None) -> tuple[ft.data.Data, dict[str, int]]:
    """Return the batches, and for records how many were read, truncated and dropped."""
    if read is None:  # `training.load_data` batches the held-out text by micro-batches
        return training.load_data(replace(options, micro_batch_size=eval_rows(options)), base), {}
    length = options.length or USUAL_LENGTH
    return read.prepare(options, base, length, shuffle=options.shuffle, eval_batch_size=eval_rows(options))


def eval_rows(options: Options) -> int:
    return options.eval_batch_size or options.rows_at_once()


def prompts_in_use(options: Options, base: ft.Bundle, read: records.Records | None) -> set[str]:
    """Return the kinds of prompt that the training records are shown in, as `ft.data.prompt_of` names them."""
    mixed_in = filter(ft.data.holds_records, options.mixed_texts())
    others = (ft.data.read_records(text, on_disk=True) for text in mixed_in)
    every_record = chain(read.training if read else (), *others)
    return {ft.data.prompt_of(record, ft.io.tokenizer_of(base)) for record in every_record}


def show_plan(given: Options, options: Options, base: ft.Bundle, read: records.Records | None) -> None:
    first_rows = rows_of_first_source(options, base, read)
    options = resolve(options, base, planned_rows(options, first_rows))
    plan = {"": "run"} | plans.planned(options, lora.trainable(options, base)) | compression.described(options)
    if read:  # records have all lengths, so the options do not tell how many tokens they make
        del plan["tokens"]
        plan["records"] = first_rows
    plans.print_plan(identify("finetune", given, options, ADJUSTABLE), [plan])
    if read and base.tokenizer and ft.parallel.rank() == 0:
        show_record(read.training, base, options.length or USUAL_LENGTH)


def rows_of_first_source(options: Options, base: ft.Bundle, read: records.Records | None) -> int:
    """Count the rows of --data that will train. Text is read only if the plan needs its epochs."""
    if read is None and options.steps and not options.each_epoch:
        return 0
    if read and base.tokenizer is None:
        return len(read.training)
    # A dry run cannot sample text, and text that is sampled takes nothing from --data.
    alone = replace(options, mix=())
    if is_sampled(options.eval_data):
        alone = replace(alone, eval_data=None, eval_windows=0)
    return load_data(alone, base, read)[0].rows or 0


def planned_rows(options: Options, first: int) -> int:
    """Return the rows in one epoch of the whole data mixture, given that the first source has `first` rows."""
    for source, text in zip(options.mix, options.mixed_texts(), strict=True):
        if not is_sampled(source):
            text.files()  # it raises if there are none
    if options.mix and not options.source_weights():
        log.info("The plan counts the first source alone. The others count by their sizes, which add steps.")
    weights = options.source_weights() or [1]
    return round(first * sum(weights) / weights[0]) if min(weights) > 0 else first


def remembering(prompts: set[str], base: ft.Bundle) -> ft.Bundle:
    """If all records use the Alpaca prompt, or all the plain one, make that prompt the model's chat template."""
    if prompts not in ({"alpaca"}, {"plain"}):
        return base
    log.info(f"The result's chat template will be the {min(prompts)} prompt that it is tuned with.")
    return base.with_chat_template(min(prompts))


def show_record(read: Sequence[ft.data.Record], base: ft.Bundle, length: int) -> None:
    """Print the first record that has a target, as the model sees it, with the targets marked.

    The text goes to standard error, since scripts read the plan from standard output.
    """
    for record in read[:_SHOWN_WITHIN]:
        rows = ft.data.shown(record, ft.io.tokenizer_of(base), length=length)
        if rows:
            texts = ["".join(f"⟦{text}⟧" if target else text for text, target in row) for row in rows]
            heading = f"{record.place}, as the model sees it, with the targets in ⟦ ⟧:"
            TextOnly(sys.stderr).write("\n\n".join([heading, *texts]) + "\n")
            return


def resolve(given: Options, base: ft.Bundle, rows: int) -> Options:
    """Work out the options that were not given, for an epoch of so many `rows`."""
    if not (given.steps or given.epochs):
        raise ft.InputError("--epochs is 0, and no --steps are given.")
    epoch = rows / given.batch_size
    steps = given.steps or math.ceil(round(given.epochs * epoch, 9))
    begun = replace(given, steps=steps).original_step_count()
    settled = replace(
        given,
        steps=steps,
        train_embeddings=given.train_embeddings or bool(given.add_tokens),
        eval_every=math.ceil(epoch) if "eval" in given.each_epoch else given.eval_every,
        save_every=math.ceil(epoch) if "save" in given.each_epoch else given.save_every,
        warmup=given.warmup if given.warmup or given.warmup_ratio is None else math.ceil(given.warmup_ratio * begun),
    )
    lr = optimizing.default_lr(given, adam=1e-3 if given.lora_rank else 2e-4, sgdm=0.03)
    every = max(1, steps // 5) if given.keep_best else None
    return training.resolve(settled, base, length=USUAL_LENGTH, lr=lr, eval_every=every)


def compressed(options: Options, base: ft.Bundle, run: fitting.Run) -> ft.Bundle:
    """Run the compression stage, and return the compressed model.

    If training has already begun, the model comes from the newest stage's checkpoint instead. Only its structure
    matters then, since `fit` restores the values.
    """
    if ft.run.current_stage(options.out) > 1:
        saved = fitting.saved_model(options, base)
        kept = {*base.params, *ft.quant.step_names(saved.params)}  # and not the leaves of its adapters
        return replace(saved, params={name: leaf.float() for name, leaf in saved.params.items() if name in kept})

    windows = run.data.calibration(options.calib_size or compression.MOST_ROWS)
    memory.announce_passes(options, base, options.length or 1, compression.tokens_of(windows), trains=True)
    errors: dict[str, float] = {}

    def compress(state: ft.TrainState) -> ft.TrainState:
        dense = ft.Bundle(base.model, state.params, {}, masks=state.masks)
        result = compression.compressed(options, dense, windows, ft.run.blocks_folder(options.out), errors)
        return state._replace(params=result.params, masks=result.masks)

    # This stage takes no steps, so its optimizer needs no moments.
    idle = ft.make_step(ft.losses.next_token(base.model), ft.optim.chain(), frozen=base.frozen)
    stage = ft.run.Stage(1, begin=compress)
    result = run.fit(replace(options, steps=0), base, idle, stage, columns=lambda state: errors)
    return base.at(result.state)


ALIASES = {**compression.ALIASES, **trainer_flags.ALIASES}

COMMAND = Command(
    "finetune",
    Options,
    main,
    ALIASES,
    {"published": PUBLISHED},
    example="--model runs/small --data train.json --out runs/tuned",
)

if __name__ == "__main__":
    COMMAND.run()
