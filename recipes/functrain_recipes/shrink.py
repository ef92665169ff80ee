"""Multi-shot pruning of heads and MLP width, after Shen et al., "Pruning Large Language Models to Intra-module
Low-rank Architecture with Transitional Activations" (2024)."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.spellings import Spellings, value_of
from functrain_recipes.command_line.values import Count, Share, Whole, token_count
from functrain_recipes.options import fitting, memory, optimizing, plans, training
from functrain_recipes.options.data import is_sampled
from functrain_recipes.options.model import in_memory
from functrain_recipes.options.refit import RefitOptions
from functrain_recipes.options.run import identify, in_run_folder
from functrain_recipes.options.training import TrainOptions

log = logging.getLogger("functrain")

SHORTEST_WARMUP = 10
USUAL_LENGTH = 512


@dataclass(frozen=True, kw_only=True)
class Options(RefitOptions, TrainOptions):
    """Remove neurons, attention heads and blocks in several shots, with training after each, and then fine-tune.

    -s is --sparsity in percent, and -t is --ft-tokens in billions."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, or a built-in size such as tiny-llama for fresh weights."""
    out: str = "runs/shrink"
    """The run folder. The same command again resumes it, also in mid-shot."""
    max_parameters: str | None = None
    """The size to end at, as in 100M or 75%. Where to cut is then chosen over neurons, heads and blocks."""
    widths_by_layer: bool = False
    """Let --max-parameters give each layer its own widths. That is better, but a Hugging Face folder pads them."""
    target_layers: Count | None = None
    """The number of blocks to end at."""
    sparsity: Share | None = None
    """The share to remove from the attention width and the MLP width. Head counts are rounded to the nearest valid
    layout, and stay in a model that runs on transformers' code."""
    target_mha_dim: Count | None = None
    """The attention width to end at: heads x head size. It overrides --sparsity."""
    target_kv_heads: Count | None = None
    """The KV heads to end at. By default as many as the attention width allows."""
    target_mlp_dim: Count | None = None
    """The MLP width to end at, or that of each expert. It overrides --sparsity."""
    target_experts: Count | None = None
    """The number of experts that each MoE layer ends with."""
    prune_shots: Count = 4
    """The number of shots, each of which is a cut followed by training. With a single shot, only the fine-tune
    trains."""
    prune_mode: Literal["fisher", "acts", "taylor", "magnitude", "random"] | None = None
    """How heads and neurons are ranked. By default fisher, or acts with --no-repair. magnitude and random are
    controls."""
    repair: bool = True
    """Refit what remains by least squares. --no-repair is the published method."""
    drift: bool = True
    """Refit every matrix, so that later layers make up for earlier ones. --no-drift refits each cut branch alone."""
    rising_lr: bool = False
    """Train the last shot at twice --lr, with a short warm-up, as published. --no-repair implies it."""
    keep_best: bool = True
    """End each shot and the fine-tune with the weights that had the lowest validation loss, which may be those from
    before its first step."""
    mode: Literal["prune", "ft", "all"] = "all"
    """What to run: prune is the shots, ft is the fine-tune, and all is both. ft carries on from the shots in --out,
    with their options."""
    calib_size: Count = 32
    """Evenly spaced windows of the training text to score on."""
    prune_tokens: str = "100K"
    """Tokens to train on between the shots, as in 50000, 2M or 1B."""
    ft_tokens: str = "100K"
    """Tokens of the fine-tune."""
    steps: Whole = 0
    """Steps of the fine-tune, in place of --ft-tokens."""
    batch_size: Count = 2
    """Rows in one optimizer step."""
    beta2: Share = 0.95
    """Adam's second decay."""


CUTTING = (
    "model",
    "tokenizer",
    "sparsity",
    "target_mha_dim",
    "target_kv_heads",
    "target_mlp_dim",
    "prune_shots",
    "prune_mode",
    "repair",
    "calib_size",
    "prune_tokens",
    "max_parameters",
    "widths_by_layer",
    "target_layers",
    "ridge",
    "drift",
    "rising_lr",
    "target_experts",
)
"""The options that decide the shots, and that `--mode ft` therefore cannot change."""


class Part(NamedTuple):
    """A part of the run is a shot, or the fine-tune."""

    name: str
    goal: ft.prune.Goal
    options: Options


@in_run_folder
def main(given: Options) -> ft.run.Result | None:
    base = given.loader.load_paged()
    ft.prune.require_sliceable(base.model, base.masks)
    parts = plan(given, base)
    fine_tune = parts[-1].options
    options = replace(fine_tune, steps=given.steps, warmup=given.warmup, warmdown=given.warmdown)
    if given.mode == "prune" or not fine_tune.steps:
        parts.pop()
    shots = options.prune_shots
    first = ft.run.current_stage(options.out)
    unspent = open_options(given) if first <= shots else ()
    config = identify("shrink", given, options, ["mode"], extensible=(), unspent=unspent)
    steps = sum(part.options.steps for part in parts)
    if given.mode != "ft" and first <= shots:
        length = given.choose_length(base, USUAL_LENGTH)
        memory.announce_passes(options, base, length, options.calib_size * length, trains=steps > 0)
    if options.dry_run:
        show_plan(options, config, base, parts)
        return None

    if first > len(parts):
        raise ft.InputError(f"{options.out} has finished its shots and begun its fine-tune. Go on with --mode ft.")
    if given.mode == "ft" and len(parts) == shots:
        raise ft.InputError("--mode ft has no tokens to train on. Give --ft-tokens.")
    if steps:
        base = in_memory(base)
    shrunk = last_shot(options, base) if given.mode == "ft" and first <= shots else None
    run = fitting.prepare(
        options, config, base, steps=steps, calibration_rows=options.calib_size, sample_anew=shrunk is not None
    )
    if steps:
        options, run = fitting.back_off(given, options, base, run)
        parts = plan(replace(given, lr=options.lr), base)[: len(parts)]
    windows = [] if given.mode == "ft" else run.data.calibration(options.calib_size)
    if shrunk:
        warn_of_other_data(options.out, run.data)
        base = shrunk
        first = shots + 1
    del shrunk  # so that its weights are freed once the fine-tune has replaced them

    assess = fitting.assessment(options, run.data.held_out)
    for number, part in enumerate(parts[first - 1 :], first):
        log.info(f"{part.name}: {described(part.goal)}, {part.options.steps:,} steps.")
        optimizer = optimizing.make_optimizer(part.options) if part.options.steps else ft.optim.chain()
        step = replace(run.step(part.options, base, optimizer), frozen_may_go=True)
        begin = partial(cut, options, base, step, windows, part.goal) if number <= shots else None
        stage = ft.run.Stage(number, last=number == len(parts), begin=begin, own_folder=number <= shots)
        result = run.fit(part.options, base, step, stage, keep_best=options.keep_best, assess=assess)
        if not result.finished:
            break
        base = base.at(result.state)
        result = result._replace(state=result.state._replace(opt={}))  # the next stage needs the moments' memory
    else:
        print_stages(parts, result)

    removal = results.Removal(could_sample=not is_sampled(options.data), trains=True, refits=options.repair)
    results.conclude(options.out, result.summary, push_to_hub=options.push_to_hub, removal=removal)
    return result


def open_options(given: Options) -> tuple[str, ...]:
    """Return the options that may still change while the fine-tune has not begun.

    These are its length, and under --mode ft all options that do not decide the shots, such as the data and the
    optimizer.
    """
    others = asdict(given).keys() - set(CUTTING) if given.mode == "ft" else ()
    return ("ft_tokens", "steps", *others)


def warn_of_other_data(out: str, data: ft.data.Data) -> None:
    recorded = json.loads(Path(out, "config.json").read_bytes())["fingerprints"]["data"]
    if recorded != data.fingerprint:
        log.warning("The fine-tune has other data than the shots, so their perplexities may not be comparable.")


def show_plan(options: Options, config: ft.run.RunConfig, base: ft.Bundle, parts: list[Part]) -> None:
    rows = [{"": "start", **plans.sizes(base), **stored(options, base)}]
    for part in parts:
        smaller = ft.prune.preview(base, part.goal)
        rows.append({"": part.name, **plans.planned(part.options, smaller), **stored(options, smaller)})
    plans.print_plan(config, rows)
    if options.max_parameters:
        log.info("These widths are a guess. The run chooses them by their scores, within the same limit.")


def final_goal(given: Options, base: ft.Bundle) -> ft.prune.Goal:
    """Return the size that the last shot ends at."""
    now = ft.prune.Widths.of(base.axes, base.params)
    head_dim = base.axes.known.get("head_dim", 0)
    wanted = {"attention": given.target_mha_dim, "kv_heads": given.target_kv_heads, "mlp": given.target_mlp_dim}
    if given.max_parameters and (given.sparsity is not None or any(wanted.values())):
        raise ft.InputError("--max-parameters chooses the widths itself. Leave out --sparsity and the target widths.")
    if given.widths_by_layer and not given.max_parameters:
        raise ft.InputError("--widths-by-layer needs --max-parameters, which it shares out among the layers.")
    if not now.heads and (given.target_mha_dim or given.target_kv_heads):
        base.axes.require_cuttable("kv_heads")
    if not now.mlp and (given.target_mlp_dim or given.sparsity):
        base.axes.require_cuttable("mlp")
    reason = base.axes.uncuttable.get("group")
    if reason and now.heads and given.sparsity and not given.target_mha_dim:
        raise ft.InputError(f"--sparsity cuts heads too, but {reason}. Use --target-mlp-dim or --max-parameters.")
    size = ft.prune.count_parameters(base.model, base.params, padded=not given.widths_by_layer)
    if text := given.max_parameters:
        what = "parameters. Write it as in 100M, or as a share of the model's, such as 75%"
        limit = int(size * Decimal(text[:-1]) / 100) if re.fullmatch(r"\d+\.?\d*%", text) else token_count(text, what)
        goal = ft.prune.Goal(None, given.target_layers, limit, given.widths_by_layer)
    else:
        goal = ft.prune.Goal(
            ft.prune.target_widths(now, head_dim, sparsity=given.sparsity, **wanted), given.target_layers
        )
    goal = goal._replace(experts=given.target_experts)
    if ft.tree.size(ft.prune.preview(base, goal).params) == ft.tree.size(base.params):
        attention = f", an attention width of {now.heads * head_dim:,}" if now.heads else ""
        targets = "--target-layers, --target-mha-dim" if now.heads else "--target-layers"
        raise ft.InputError(
            f"There is nothing to cut: the model keeps its {size:,} parameters{attention} and an MLP of {now.mlp:,}. "
            f"Give a lower --max-parameters, {targets} or --target-mlp-dim, or a --sparsity."
        )
    return goal


def described(goal: ft.prune.Goal) -> str:
    text = f"MLP {goal.widths.mlp:,}" if goal.widths else f"{goal.parameters:,} parameters"
    if goal.widths and goal.widths.heads:
        text = f"{goal.widths.heads} heads, {text}"
    if goal.experts:
        text += f", {goal.experts} experts"
    if goal.layers:
        text += f", {goal.layers} blocks"
    return text


def plan(given: Options, base: ft.Bundle) -> list[Part]:
    """Return the shots, each with an equal part of the cut, and then the fine-tune."""
    goal = final_goal(given, base)
    count = given.prune_shots
    now = ft.prune.Widths.of(base.axes, base.params)
    published = given.rising_lr or not given.repair
    size = ft.prune.count_parameters(base.model, base.params, padded=not goal.by_layer)
    length = given.choose_length(base, USUAL_LENGTH)
    sizes = ft.axes.sizes(base.axes, base.params)
    experts = min((size for axis, size in sizes.items() if axis.startswith("experts.")), default=0)
    lr = optimizing.default_lr(given, adam=1e-4, sgdm=0.03) if given.lr is None else given.lr

    def steps_for(tokens: int) -> int:
        return max(1, tokens // (given.batch_size * length)) if tokens else 0

    def resolved(part: Options, **defaults: Any) -> Options:
        # A fresh Adam's first steps move every weight by the learning rate, which undoes a refit.
        shortest = 0 if published else min(part.steps // 2, SHORTEST_WARMUP)
        warmup = min(10_000, max(part.steps // 10, shortest))
        score = "fisher" if given.repair else "acts"
        return training.resolve(part, base, length=length, warmup=warmup, prune_mode=score, **defaults)

    def on_the_way(start: int, end: int | None, number: int) -> int | None:
        return end and start - (start - end) * number // count

    def layers_after(number: int) -> int | None:
        """Leave whole periods of a wrapped model's blocks to the later shots, so that their scores can choose."""
        depth = len(base.model.blocks)
        layers = on_the_way(depth, goal.layers, number)
        if layers and goal.layers and isinstance(base.model, ft.models.ModuleLM):
            return min(depth, layers + (goal.layers - layers) % base.model.block_period)
        return layers

    parts = []
    shots = ft.prune.shots(now, goal.widths or now, sizes.get("head_dim", 0), count, token_count(given.prune_tokens))
    for number, shot in enumerate(shots, 1):
        factor = shot.lr_factor if published else min(1.0, shot.lr_factor)
        muon_lr = given.muon_lr and given.muon_lr * factor
        of_shot = replace(given, steps=steps_for(shot.tokens), lr=lr * factor, muon_lr=muon_lr)
        shot_goal = ft.prune.Goal(
            shot.widths if goal.widths else None,
            layers_after(number),
            on_the_way(size, goal.parameters, number),
            goal.by_layer,
            nearest=True,  # widths go in steps, so an earlier shot may have passed this one's size already
            experts=on_the_way(experts, goal.experts, number),
        )
        if goal.layers:  # A depth on the way may be one that the model's config cannot describe.
            ft.prune.preview(base, ft.prune.Goal(layers=shot_goal.layers))
        parts.append(Part(f"shot {number}", shot_goal, resolved(of_shot, eval_every=None)))
    fine_tune = replace(given, steps=given.steps or steps_for(token_count(given.ft_tokens)))
    return [*parts, Part("fine-tune", goal, resolved(fine_tune, lr=lr, save_every=max(1, fine_tune.steps // 10)))]


def cut(
    options: Options,
    base: ft.Bundle,
    step: ft.train.Step,
    windows: list[ft.losses.Batch],
    goal: ft.prune.Goal,
    state: ft.TrainState,
) -> ft.TrainState:
    """Return the first state of a shot: the smaller model, with a fresh optimizer."""
    smaller = ft.prune.shrink(
        base.at(state),
        windows,
        goal,
        score=options.prune_mode or "fisher",
        repair=options.repair,
        drift=options.drift,
        ridge=options.ridge,
        key=state.key,
        donate=True,
        folder=ft.run.blocks_folder(options.out),
        progress=True,
    )
    return step.init(smaller.params, state.key, masks=smaller.masks)


def stored(options: Options, bundle: ft.Bundle) -> dict[str, Any]:
    """Return the columns of a plan that tell the size of the exported folder."""
    count = ft.prune.count_parameters(bundle.model, bundle.params, padded=True)
    megabytes = count * (4 if options.export_dtype == "float32" else 2) / 1e6
    return {"blocks": len(bundle.model.blocks), "stored": count, "MB": f"{megabytes:,.2f}"}


def last_shot(options: Options, base: ft.Bundle) -> ft.Bundle:
    if ft.run.finished_stages(options.out) < options.prune_shots:
        raise ft.InputError(f"--mode ft has nothing to carry on from: {options.out} has shots left. Use --mode all.")
    return fitting.saved_model(options, base)


def print_stages(parts: list[Part], result: ft.run.Result) -> None:
    shown = {"stored": "stored_parameters", "bytes": "bytes", "KV bytes a token": "kv_cache_bytes_per_token"}
    shown |= {"latency (s)": "latency_seconds", "perplexity": "eval/perplexity"}
    shown = {label: key for label, key in shown.items() if key in result.summary["before"]}
    rows = [{"": "start"} | {label: result.summary["before"][key] for label, key in shown.items()}]
    for part, stage in zip(parts, result.summary["stages"], strict=False):
        untrained = {"before training": stage["start"]["eval/perplexity"]}
        rows.append({"": part.name} | {label: stage[key] for label, key in shown.items()} | untrained)
    results.print_table(rows)
    print()


def percent(text: str, rest: list[str]) -> list[str]:
    match = re.fullmatch(r"(\d+\.?\d*)%?", text)
    value = Decimal(match[1]) if match else -1
    if not (value == 0 or 1 <= value < 100):
        raise ft.InputError(f"-s takes a percentage from 1 to below 100, not {text}. For a share, use --sparsity.")
    return [*rest, "--sparsity", str(value / 100)]


def overriding(flag: str, overridden: tuple[str, ...], value: str, rest: list[str]) -> list[str]:
    """Pass `flag` on, and clear the `overridden` flags that a preset or a saved config may have set.

    Those would otherwise override the flag that the user typed.
    """
    if value_of(rest, "--mode") == "ft":
        return [*rest, flag, value]
    unset = [word for other in overridden for word in (other, "None")]
    return [*unset, *rest, flag, value]


def mode(name: str, rest: list[str]) -> list[str]:
    """Translate --mode. For ft, add a --config that loads the options that the shots in --out ran with."""
    out = Path(value_of(rest, "--out") or Options.out)
    if name == "ft" and not (out / "config.json").exists():
        raise ft.InputError(f"--mode ft has nothing to carry on from: {out} holds no shots. Run --mode prune first.")
    carried_on = ["--config", str(out / "config.json"), "--out", str(out)] if name == "ft" else []
    return [*carried_on, *rest, "--mode", name]


def part_of_a_path(value: str, rest: list[str]) -> list[str]:
    raise ft.InputError("-x, -y and -z each named a part of the model's path. Give all of it to --model.")


TARGETS = ("--target-mha-dim", "--target-mlp-dim")
ALIASES: Spellings = {
    "--eval-samples": "--eval-windows",
    "-a": "--target-mha-dim",
    "-f": "--target-mlp-dim",
    "-k": "--prune-shots",
    "-p": "--prune-mode",
    "-m": "--mode",
    "-n": "--eval-windows",
    "-d": "--data",
    "-l": "--length",
    "-g": "--batch-size",
    "-b": "--micro-batch-size",
    "-x": part_of_a_path,
    "-y": part_of_a_path,
    "-z": part_of_a_path,
    "-s": percent,
    "-t": lambda billions, rest: [*rest, "--ft-tokens", f"{billions}B"],
    "--ft-tokens": lambda count, rest: ["--steps", "0", *rest, "--ft-tokens", count],
    "--sparsity": partial(overriding, "--sparsity", (*TARGETS, "--max-parameters")),
    "--max-parameters": partial(overriding, "--max-parameters", (*TARGETS, "--sparsity")),
    "--mode": mode,
}

PUBLISHED = {
    "model": "meta-llama/Llama-2-7b-hf",
    "target_mha_dim": 2048,
    "target_mlp_dim": 3072,
    "prune_shots": 8,
    "repair": False,
    "calib_size": 128,
    "eval_windows": 128,
    "prune_tokens": "1B",
    "ft_tokens": "50B",
    "length": 4096,
    "batch_size": 64,
    "micro_batch_size": 2,
    "lr": 5e-5,
    "streaming": True,
    "keep_best": False,
}

COMMAND = Command(
    "shrink",
    Options,
    main,
    ALIASES,
    {"published": PUBLISHED},
    example="--max-parameters 80% --data my_text/ --teacher self --out runs/small",
)

if __name__ == "__main__":
    COMMAND.run()
