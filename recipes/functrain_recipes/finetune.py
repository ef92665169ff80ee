"""Instruction tuning with masks and quantizers held, after the weight-sparsity example of NVIDIA's Model Optimizer."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from functrain_recipes.common.options import Amount, Count, TrainOptions, Whole

log = logging.getLogger("functrain")

EMBEDDINGS = adapting.EMBEDDINGS
MOST_OWN_ROWS = 64
"""That the model writes for a mixture with `self`."""
_SHOWN_WITHIN = 100  # records


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions, CompressOptions, AdaptOptions):
    """Tune on conversations, with the loss on the answers alone, and any sparsity and quantization held.

    With --sparse-fmt, --pattern or --quant-cfg it compresses first, calibrating on the training records."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, or a GGUF file."""
    data: str = ""
    """Records as messages, ShareGPT, prompt and completion, or Alpaca: JSON, CSV, parquet, xlsx or a Hub id."""
    out: str = trainer.OUT
    """The run folder. The same command again resumes it."""
    epochs: Amount = 3
    """Passes over the records."""
    steps: Whole = 0
    """Optimizer steps, in place of --epochs."""
    batch_size: Count = trainer.BATCH_SIZE
    """Records in one optimizer step."""
    eval_batch_size: Count | None = None
    """Records in one forward pass of an evaluation. By default a micro-batch."""
    eval_windows: Count = 1000
    """The most held-out records that an evaluation reads."""
    eval_every: Count | None = None
    """By default a fifth of the steps, or with --no-keep-best only before and after."""
    keep_best: bool = True
    """Return the weights with the lowest held-out loss, which may be those at the start, and not the last ones."""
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
    "model": "meta-llama/Llama-2-7b-hf", "lr": 2e-5, "weight_decay": 0.1, "epochs": 3, "length": 1024, "warmup": 0,
    "keep_best": False,
}  # fmt: skip
EARLIER = compressing.EARLIER | {"keep_best": False, "train_template_rows": False}


def main(given: Options) -> ft.run.Result | None:
    if not given.data or loading.is_own(given.data):
        raise ft.InputError("finetune needs records to train on. Name their file with --data.")
    given = training.as_begun(given, EARLIER)
    compressing.check(given)
    adapting.check(given)
    for_text = {"no-pack": not given.pack, "max-token-share": given.max_token_share}
    for_text["streaming"] = given.streaming and not given.mix
    for flag in filter(for_text.get, for_text):
        log.warning(f"--{flag} has no effect on records.")
    apply_to_process(given)
    read = records.read(given)
    base = loading.load_model(given, weights="shapes" if given.dry_run else "stored")
    options, length = compressing.resolve(given, base, "dense"), loading.choose_length(given, base, 512)
    if given.dry_run:
        options = resolve(options, base, planned_rows(given, read.planned(given)))
        plan = results.planned(options, with_frozen(options, base)) | compressing.described(options)
        plan = {"": "run", **{name: x for name, x in plan.items() if name != "tokens"}, "records": read.planned(given)}
        results.print_plan(options, training.identify("finetune", given, options, ADJUSTABLE), [plan])
        show_record(read.training, base, length)
        return None

    base = base.with_tokens(given.add_tokens) if given.add_tokens else base
    mixed = filter(ft.data.holds_records, loading.mixed_texts(given))
    others = (ft.data.read_records(text, on_disk=True) for text in mixed)
    prompts = {ft.data.prompt_of(record, ft.io.tokenizer_of(base)) for record in chain(read.training, *others)}
    ft.run.check_folder(given.out, ft.run.RunConfig(command="finetune"))  # before anything is written there
    loading.write_own_text(given, base, length, min(len(read.training), MOST_OWN_ROWS))
    at_once = given.eval_batch_size or training.rows_at_once(given)
    data, counts = read.prepare(given, base, length, shuffle=given.shuffle, eval_batch_size=at_once)
    options = resolve(options, base, data.rows or 0)
    config = training.identify("finetune", given, options, ADJUSTABLE)
    base = compressing.with_format(options, remembering(prompts, base))
    run, tuning = training.prepare(options, config, base, data=data), None
    if compressing.asked_for(options):
        base, tuning = compressed(options, base, run), ft.run.Stage(2, last=True, own_folder=False)

    frozen_before = base.frozen
    base = adapting.trainable(options, base, key=options.seed, in_template="chat" in prompts)
    adapted = adapting.adapter_base(options, base) if options.lora_rank else None
    step = run.on(base).step(options, base, optimizing.make_optimizer(options))
    frozen, base = base.frozen, replace(base, frozen=frozen_before)
    assess = damage.assessment(options, data.held_out) if tuning else None
    result = run.fit(options, base, step, tuning, facts=counts, keep_best=options.keep_best, assess=assess)
    if result.finished and options.modelopt_restore_path:
        file, tuned = Path(options.out, "finetuned_modelopt_state.pth"), base.at(result.state)
        ft.io.save_modelopt(file, tuned, like=options.modelopt_restore_path, dtype=options.export_dtype)
    if result.finished and adapted:
        tuned = replace(base.at(result.state), frozen=frozen)
        ft.io.save_adapter(Path(options.out, "adapter"), tuned, adapted, revision=options.revision and options.commit)
    return results.finish(options, result)


def planned_rows(options: Options, first: int) -> int:
    """In an epoch, with those of the other sources."""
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
    """On standard error, since scripts read the plan."""
    for record in read[:_SHOWN_WITHIN] if base.tokenizer else ():
        if rows := ft.data.shown(record, ft.io.tokenizer_of(base), length=length):
            texts = ("".join(f"⟦{text}⟧" if target else text for text, target in row) for row in rows)
            log.info(f"{record.place}, as the model sees it, with the targets in ⟦ ⟧:\n\n" + "\n\n".join(texts))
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
    lr = optimizing.usual_lr(given, adam=1e-3 if given.lora_rank else 2e-4, sgdm=0.03)
    every = max(1, steps // 5) if given.keep_best else None
    return training.resolve(settled, base, length=512, lr=lr, eval_every=every)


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
    {"published": PUBLISHED, "0.1": EARLIER},
    example="--model runs/small --data train.json --out runs/tuned",
)

if __name__ == "__main__":
    COMMAND.run()
