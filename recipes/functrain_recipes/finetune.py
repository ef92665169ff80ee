"""Tuning with masks and quantizers held, after the weight-sparsity example of NVIDIA's Model Optimizer."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import functrain as ft
from functrain_recipes.common import (
    adapting,
    compressing,
    damage,
    loading,
    memory,
    optimizing,
    records,
    results,
    trainer,
    training,
)
from functrain_recipes.common.adapting import AdaptOptions
from functrain_recipes.common.command import Command, Range, with_cache_dir
from functrain_recipes.common.compressing import CompressOptions
from functrain_recipes.common.messages import TextOnly
from functrain_recipes.common.options import Amount, Count, TrainOptions, Whole

log = logging.getLogger("functrain")

EMBEDDINGS = adapting.EMBEDDINGS
MOST_OWN_ROWS = 64
"""The most rows that the model samples for a mixture with `self`."""
USUAL_LENGTH = 512
"""The tokens in a window of text. Longer records raise it."""
_SHOWN_WITHIN = 100  # records


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions, CompressOptions, AdaptOptions):
    """Tune on records, with the loss on the answers alone, or on text. Any sparsity and quantization are held.

    With --sparse-fmt, --pattern or --quant-cfg it compresses first, calibrating on the training data."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, or a GGUF file."""
    data: str = ""
    """Records (messages, ShareGPT, prompt and completion, Alpaca, or input_ids with labels), or text: a file, a folder
    or a Hub id."""
    out: str = trainer.OUT
    """The run folder. The same command again resumes it."""
    epochs: Amount = 3
    """Passes over the data."""
    steps: Whole = 0
    """Optimizer steps, in place of --epochs."""
    batch_size: Count = trainer.BATCH_SIZE
    """Records, or windows of text, in one optimizer step."""
    eval_batch_size: Count | None = None
    """Rows in one forward pass of an evaluation. By default a micro-batch."""
    eval_every: Count | None = None
    """By default a fifth of the steps, or with --no-keep-best only before and after."""
    keep_best: bool = True
    """Return the weights with the lowest validation loss, which may be those at the start, and not the last ones."""
    each_epoch: tuple[Literal["eval", "save"], ...] = ()
    """Do these after each epoch, in place of --eval-every and --save-every."""
    warmup_ratio: Annotated[float, Range(0, 1, closed=True)] | None = None
    """The share of the steps with a rising learning rate, unless --warmup is given."""
    add_tokens: tuple[str, ...] = ()
    """New tokens, which start as the mean of the old ones. It implies --train-embeddings."""
    tf32: bool = False
    """Let fp32 matmuls on a GPU use TensorFloat-32."""
    cache_dir: str | None = None
    """Where downloads from the Hub go."""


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


def main(given: Options) -> ft.run.Result | None:
    if not given.data or loading.is_own(given.data):
        raise ft.InputError("finetune needs records or text to train on. Name their file with --data.")
    compressing.check(given)
    adapting.check(given)
    apply_to_process(given)
    read = read_records(given)
    base = loading.load_model(given, weights="shapes" if given.dry_run else "stored")
    base = base.with_tokens(given.add_tokens) if given.add_tokens else base
    options = replace(compressing.resolve(given, base, "dense"), length=choose_length(given, base))
    options = replace(options, eval_windows=training.held_out_rows(options, options.length or USUAL_LENGTH))
    if given.dry_run:
        print_plan(given, options, base, read)
        return None

    prompts = prompts_in_use(options, base, read)
    require_same_sources(given)
    own_rows = min(len(read.training), MOST_OWN_ROWS) if read else MOST_OWN_ROWS
    loading.write_own_text(options, base, options.length or USUAL_LENGTH, own_rows)
    data, counts = load_data(options, base, read)
    options = resolve(options, base, data.rows or 0)
    config = training.identify("finetune", given, options, ADJUSTABLE)
    base = compressing.with_format(options, remembering(prompts, base))
    run, tuning = training.prepare(options, config, base, data=data), None
    options, run = with_safe_lr(given, options, base, run)
    if compressing.asked_for(options):
        base, tuning = compressed(options, base, run), ft.run.Stage(2, last=True, own_folder=False)

    frozen_before = base.frozen
    base = adapting.trainable(options, base, key=options.seed, in_template="chat" in prompts)
    adapted = adapting.adapter_base(options, base) if options.lora_rank else None
    step = run.on(base).step(options, base, optimizing.make_optimizer(options))
    frozen, base = base.frozen, replace(base, frozen=frozen_before)
    assess = damage.assessment(options, data.held_out) if tuning else None
    untrained = partial(damage.with_original_settings, options)
    result = run.fit(
        options, base, step, tuning, facts=counts, keep_best=options.keep_best, assess=assess, untrained=untrained
    )
    if result.finished and options.modelopt_restore_path:
        file, tuned = Path(options.out, "finetuned_modelopt_state.pth"), base.at(result.state)
        ft.io.save_modelopt(file, tuned, like=options.modelopt_restore_path, dtype=options.export_dtype)
    if result.finished and adapted and result.summary.get("best_step") != 0:  # else it has learnt nothing
        tuned = replace(base.at(result.state), frozen=frozen)
        ft.io.save_adapter(Path(options.out, "adapter"), tuned, adapted, revision=options.revision and options.commit)
    return results.finish(options, result)


def require_same_sources(given: Options) -> None:
    """Refuse another run's folder before the model samples text into it. The other options depend on that text."""
    sources = {"mix": given.mix, "eval_data": given.eval_data}
    ft.run.check_folder(given.out, ft.run.RunConfig(sources, command="finetune", movable=sources))


def with_safe_lr(given: Options, options: Options, base: ft.Bundle, run: training.Run) -> tuple[Options, training.Run]:
    """Try a default learning rate on what will be trained, and lower it if it harms the model."""
    trained = adapting.trainable(options, base, key=options.seed)
    options, tried = optimizing.back_off(given, options, trained, run.on(trained))
    return options, replace(run, config=tried.config)


def read_records(options: Options) -> records.Records | None:
    """Return the records of --data, or None if that is text."""
    if not ft.data.holds_records(loading.text_of(options), beside_text=records.ALL_SHAPES):
        if options.streaming and (not options.steps or options.each_epoch):
            raise ft.InputError("A stream has no epochs. Give --steps and no --each-epoch, or leave out --streaming.")
        return None
    if not options.pack:
        log.warning("--no-pack has no effect on records.")
    if options.max_token_share:
        log.warning("--max-token-share has no effect on records.")
    return records.read(options, records.ALL_SHAPES)


def choose_length(options: Options, base: ft.Bundle) -> int:
    """Return --length, or else a length in which every record is whole."""
    if options.length:
        return loading.choose_length(options, base, USUAL_LENGTH)
    longest = records.longest_row(records.sources_of(options, records.ALL_SHAPES), base) or 0
    return max(longest, min(USUAL_LENGTH, base.model.positions or USUAL_LENGTH))


def load_data(options: Options, base: ft.Bundle, read: records.Records | None) -> tuple[ft.data.Data, dict[str, int]]:
    """Return the batches, and for records how many were read, truncated and dropped."""
    if read is None:  # `training.load_data` batches the held-out text by micro-batches
        return training.load_data(replace(options, micro_batch_size=eval_rows(options)), base), {}
    length = options.length or USUAL_LENGTH
    return read.prepare(options, base, length, shuffle=options.shuffle, eval_batch_size=eval_rows(options))


def eval_rows(options: Options) -> int:
    return options.eval_batch_size or training.rows_at_once(options)


def prompts_in_use(options: Options, base: ft.Bundle, read: records.Records | None) -> set[str]:
    """Return the kinds of prompt that the training records are shown in, as `ft.data.prompt_of` names them."""
    mixed = filter(ft.data.holds_records, loading.mixed_texts(options))
    others = (ft.data.read_records(text, on_disk=True) for text in mixed)
    every_record = chain(read.training if read else (), *others)
    return {ft.data.prompt_of(record, ft.io.tokenizer_of(base)) for record in every_record}


def print_plan(given: Options, options: Options, base: ft.Bundle, read: records.Records | None) -> None:
    first_rows = rows_of_first_source(options, base, read)
    options = resolve(options, base, planned_rows(options, first_rows))
    plan = {"": "run"} | results.planned(options, with_frozen(options, base)) | compressing.described(options)
    if read:  # records have all lengths, so the options do not tell how many tokens they make
        del plan["tokens"]
        plan["records"] = first_rows
    results.print_plan(options, training.identify("finetune", given, options, ADJUSTABLE), [plan])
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
    if loading.is_own(options.eval_data):
        alone = replace(alone, eval_data=None, eval_windows=0)
    return load_data(alone, base, read)[0].rows or 0


def planned_rows(options: Options, first: int) -> int:
    """Return the rows of an epoch, with those of the other sources, if the `first` has so many."""
    for source, text in zip(options.mix, loading.mixed_texts(options), strict=True):
        if not loading.is_own(source):
            text.files()  # it raises if there are none
    if options.mix and not loading.weights_of(options):
        log.info("The plan counts the first source alone. The others count by their sizes, which add steps.")
    weights = loading.weights_of(options) or [1]
    return round(first * sum(weights) / weights[0]) if min(weights) > 0 else first


def remembering(prompts: set[str], base: ft.Bundle) -> ft.Bundle:
    """If all records are shown in a prompt of their own, that becomes the model's chat template."""
    if prompts not in ({"alpaca"}, {"plain"}):
        return base
    log.info(f"The result's chat template will be the {min(prompts)} prompt that it is tuned with.")
    return base.with_chat_template(min(prompts))


def show_record(read: Sequence[ft.data.Record], base: ft.Bundle, length: int) -> None:
    """Print the first record that has a target, as it was typed. It goes to standard error: scripts read the plan."""
    for record in read[:_SHOWN_WITHIN]:
        rows = ft.data.shown(record, ft.io.tokenizer_of(base), length=length)
        if rows:
            texts = ["".join(f"⟦{text}⟧" if target else text for text, target in row) for row in rows]
            heading = f"{record.place}, as the model sees it, with the targets in ⟦ ⟧:"
            TextOnly(sys.stderr).write("\n\n".join([heading, *texts]) + "\n")
            return


def with_frozen(options: Options, base: ft.Bundle) -> ft.Bundle:
    return adapting.trainable(options, base)


def resolve(given: Options, base: ft.Bundle, rows: int) -> Options:
    if not (given.steps or given.epochs):
        raise ft.InputError("--epochs is 0, and no --steps are given.")
    epoch = rows / given.batch_size
    steps = given.steps or math.ceil(round(given.epochs * epoch, 9))
    begun = training.first_steps(replace(given, steps=steps))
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


def compressed(options: Options, base: ft.Bundle, run: training.Run) -> ft.Bundle:
    """The model after the run's first stage. Once the second has begun, any state of the same form will do."""
    if ft.run.current_stage(options.out) > 1:
        saved = loading.saved_model(options, base)
        own = {*base.params, *ft.quant.step_names(saved.params)}  # and not the leaves of its adapters
        return replace(saved, params={name: leaf.float() for name, leaf in saved.params.items() if name in own})
    windows = run.data.calibration(options.calib_size or compressing.MOST_ROWS)
    memory.of_passes(options, base, options.length or 1, compressing.tokens_of(windows), trains=True)
    stage, columns = compressing.stage(options, base.decoder, windows, last=False)
    idle = compressing.idle_step(base)
    return base.at(run.fit(replace(options, steps=0), base, idle, stage, columns=columns).state)


def apply_to_process(options: Options) -> None:
    import torch

    with_cache_dir(options)
    if options.tf32:
        torch.backends.cuda.matmul.allow_tf32 = True


ALIASES = {**compressing.ALIASES, **trainer.ALIASES}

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
