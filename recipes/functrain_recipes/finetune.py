"""Instruction tuning with masks and quantizers held, after the weight-sparsity example of NVIDIA's Model Optimizer."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from pathlib import Path

import functrain as ft
from functrain_recipes import compressing, loading, optimizing, records, results, training
from functrain_recipes import finetune_options as own
from functrain_recipes.command import Command
from functrain_recipes.finetune_options import Options

log = logging.getLogger("functrain")

EMBEDDINGS = ("embed.weight", "positions.weight")


def main(given: Options) -> ft.run.Result | None:
    if not given.data:
        raise ft.InputError("finetune needs records to train on. Name their file with --data.")
    compressing.check(given)
    for flag, set_ in (
        ("streaming", given.streaming),
        ("no-pack", not given.pack),
        ("max-token-share", given.max_token_share),
    ):
        if set_:
            log.warning(f"--{flag} has no effect on records.")
    own.apply_to_process(given)
    read = records.read(given)
    base = loading.load_model(given)
    options, length = compressing.resolve(given, base, "dense"), loading.choose_length(given, base, 512)
    if given.dry_run:
        options = resolve(options, base, read.planned(given))
        plan = results.planned(options, with_frozen(options, base)) | compressing.described(options)
        plan = {"": "run", **{name: x for name, x in plan.items() if name != "tokens"}, "records": read.planned(given)}
        results.print_plan(options, training.identify("finetune", given, options, own.ADJUSTABLE), [plan])
        return None

    base = base.with_tokens(given.add_tokens) if given.add_tokens else base
    at_once = given.eval_batch_size or training.rows_at_once(given)
    data, counts = read.prepare(given, base, length, shuffle=given.shuffle, eval_batch_size=at_once)
    options = resolve(options, base, data.rows or 0)
    config = training.identify("finetune", given, options, own.ADJUSTABLE)
    base = compressing.with_format(options, base)
    run, tuning = training.prepare(options, config, base, data=data), None
    if compressing.asked_for(options):
        base, tuning = compressed(options, base, run), ft.run.Stage(2, last=True, own_folder=False)

    step = run.step(options, with_frozen(options, base), optimizing.make_optimizer(options))
    result = run.fit(options, base, step, tuning, facts=counts)
    if result.finished and options.modelopt_restore_path:
        file, tuned = Path(options.out, "finetuned_modelopt_state.pth"), base.at(result.state)
        ft.io.save_modelopt(file, tuned, like=options.modelopt_restore_path, dtype=options.export_dtype)
    return results.finish(options, result)


def with_frozen(options: Options, base: ft.Bundle) -> ft.Bundle:
    frozen = () if options.train_embeddings else tuple(name for name in EMBEDDINGS if name in base.params)
    return replace(base, frozen=base.frozen + frozen)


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
    return training.resolve(
        settled, base, length=512, lr=optimizing.usual_lr(given, adam=2e-4, sgdm=0.03), eval_every=None
    )


def compressed(options: Options, base: ft.Bundle, run: training.Run) -> ft.Bundle:
    """The model after the run's first stage. Once the second has begun, any state of the same form will do."""
    if ft.run.current_stage(options.out) > 1:
        return loading.saved_model(options, base)
    windows = run.data.calibration(options.calib_size or compressing.MOST_ROWS)
    stage, columns = compressing.stage(options, base.decoder, windows, last=False)
    idle = compressing.idle_step(base)
    return base.at(run.fit(replace(options, steps=0), base, idle, stage, columns=columns).state)


COMMAND = Command(
    "finetune",
    Options,
    main,
    own.ALIASES,
    {"published": own.PUBLISHED},
    own.trainer_spellings,
    example="--model runs/small --data train.json --out runs/tuned",
)

if __name__ == "__main__":
    COMMAND.run()
