"""Dense or fixed-mask pretraining: the inner loop of Kotar and Tuckute, "Model Connectomes" (2025)."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Count, Range, Share
from functrain_recipes.options import fitting, optimizing, plans, pretraining
from functrain_recipes.options.pretraining import PretrainOptions
from functrain_recipes.options.run import identify, in_run_folder

log = logging.getLogger("functrain")


@dataclass(frozen=True, kw_only=True)
class Options(PretrainOptions):
    """Train a model from fresh weights, from pretrained ones, or from a connectome with its mask held."""

    out: str = "runs/pretrain"
    """The run folder. The same command again resumes it."""
    init_from: str | None = None
    """Where the starting weights come from: a connectome's run folder or file, a model folder, or a .pt checkpoint
    of the original implementation. It also sets the model's sizes. To go on training a model as it is, use --model."""
    init_method: Literal["init_pruned", "largest", "random", "shuffled_signs", "dense"] | None = None
    """How to start from --init-from. init_pruned, the default, takes the connectome itself, and largest keeps the
    largest weights of a trained model. The others are controls: random is a random wiring as dense as the
    connectome, shuffled_signs is the connectome's mask with shuffled signs, and dense is fresh weights with no mask."""
    init_alpha: Annotated[float, Range(1e-6, 1, closed=True)] = 0.2
    """The share of each matrix's weights that --init-method largest keeps."""
    fully_train_embs: bool = False
    """Make the embeddings and the head dense, and draw them afresh."""
    sparsity: Share | None = None
    """The share of each matrix to mask. With --fully-train-embs, only of those in the blocks."""
    mask_method: Literal["static", "magnitude", "rigl"] = "static"
    """Hold a mask, by default a random one; prune the smallest weights gradually; or drop and regrow as in RigL."""
    mask_every: Count | None = None
    """Steps between updates of the masks. By default a 20th of the steps, and at most 100. The updates stop three
    quarters of the way through the run."""


@in_run_folder
def main(given: Options) -> ft.run.Result | None:
    if not given.init_from and given.init_method not in (None, "dense"):
        raise ft.InputError(f"--init-method {given.init_method} needs a model to start from. Name it with --init-from.")
    if given.init_alpha != Options.init_alpha and given.init_method != "largest":
        log.warning("--init-alpha has no effect without --init-method largest.")
    fresh = given.init_method == "dense"
    base = pretraining.load_model(given, init_from=given.init_from, weights="fresh" if fresh else "stored")
    if given.init_from:
        pretraining.require_unquantized(base)
    default_method = "init_pruned" if given.init_from else None
    # A wiring keeps little of its source's weights, so it takes the learning rate of fresh weights.
    from_scratch = fresh or bool(given.init_from)
    options = pretraining.resolve(given, base, from_scratch, init_method=default_method, warmdown=given.steps * 7 // 8)
    check_masks(given)
    if given.mask_method != "static" and not given.mask_every:
        options = replace(options, mask_every=max(1, min(100, options.original_step_count() // 20)))
    config = identify("pretrain", given, options, pretraining.ADJUSTABLE)
    if options.dry_run:
        plans.print_plan(config, [{"": "run", **plans.planned(options, base)}])
        return None

    params, masks = initial_wiring(options, base)
    # The run is prepared with the model as loaded, which is what --teacher self means.
    run = fitting.prepare(options, config, base, init_from=options.init_from, reinitialized=fresh)
    if not from_scratch:
        options, run = fitting.back_off(given, options, base, run)
    base, edit, probes = set_up_masks(options, replace(base, params=params, masks=masks))
    step = run.step(options, base, optimizing.make_optimizer(options), **probes)
    result = run.fit(options, base, step, edit=edit, best="validation/loss", **pretraining.measures(options, base, run))
    results.conclude(options.out, result.summary, push_to_hub=options.push_to_hub)
    return result


def check_masks(options: Options) -> None:
    if options.mask_method == "magnitude" and not options.sparsity:
        raise ft.InputError("--mask-method magnitude needs the --sparsity to end at.")
    if options.mask_every and options.mask_method == "static":
        log.warning("--mask-every has no effect without --mask-method magnitude or rigl.")


def set_up_masks(options: Options, base: ft.Bundle) -> tuple[ft.Bundle, ft.train.Edit | None, dict[str, ft.Probe]]:
    """Return the model with its initial masks, the edit that updates the masks, and the probes that the edit reads."""
    where = ft.optim.block_matrices if options.fully_train_embs else ft.optim.matrices
    end = max(1, options.original_step_count() * 3 // 4)
    every = options.mask_every or 1
    if options.sparsity or options.mask_method != "static":
        pretraining.require_unquantized(base)
    if options.mask_method == "magnitude":
        return base, ft.sparse.gradual_magnitude(options.sparsity or 0, end=end, every=every, where=where), {}
    if options.sparsity and base.masks:
        raise ft.InputError("The model has masks already. Leave out --sparsity, or go on with --mask-method magnitude.")
    if options.sparsity:
        key = ft.random.fold_in(ft.random.key(options.seed), "masks")
        base = replace(base, masks=ft.sparse.random_masks(base.params, options.sparsity, key, where=where))
    if options.mask_method == "static":
        return base, None, {}
    if not base.masks:
        raise ft.InputError("--mask-method rigl needs a --sparsity, or a sparse model to start from.")
    return base, ft.sparse.rigl(end=end, every=every), {"unmasked": ft.probes.unmasked_grads().every(every)}


def initial_wiring(options: Options, base: ft.Bundle) -> ft.sparse.Wiring:
    """Return the first weights, and the masks to hold."""
    key = ft.random.fold_in(ft.random.key(options.seed), "wiring")
    method = options.init_method
    wiring = ft.sparse.Wiring(base.params, ft.masks.weights(base.masks))
    if method == "largest":
        wiring = ft.sparse.keep_largest(base.params, options.init_alpha)
    elif method not in (None, "dense") and not wiring.masks:
        try:
            wiring = ft.sparse.from_values(base.params)
        except ft.InputError as error:
            raise ft.InputError(
                f"{options.init_from} is not a connectome. {error} To make one of a trained model's weights, use "
                "--init-method largest; to train them on as they are, use --model."
            ) from None
    if method == "init_pruned" and Path(options.init_from or "").suffix in (".pt", ".pth", ".ckpt"):
        wiring = ft.sparse.to_signs(*wiring)
    elif method == "init_pruned" and not has_connectome_magnitudes(wiring):
        log.warning(f"The live weights of {options.init_from} are not all +-0.02. They start as stored, not as signs.")
    if method == "random":
        wiring = ft.sparse.random_wiring(wiring, key)
    if method == "shuffled_signs":
        wiring = ft.sparse.shuffled_signs(wiring, key)
    return ft.sparse.dense_embeddings(wiring, ft.random.fold_in(key, "dense")) if options.fully_train_embs else wiring


def has_connectome_magnitudes(wiring: ft.sparse.Wiring) -> bool:
    """Tell whether every live weight has a connectome's magnitude."""
    for name, live in wiring.masks.items():
        deviation = (wiring.params[name].abs() - ft.sparse.MAGNITUDE).abs()
        if ft.tree.nonzeros(live & (deviation > 1e-4)):
            return False
    return True


PUBLISHED = pretraining.PUBLISHED | {"steps": 2001, "warmdown": 1750}

COMMAND = Command(
    "pretrain",
    Options,
    main,
    pretraining.ALIASES,
    {"published": PUBLISHED},
    example="--init-from runs/outer --data small_corpus.txt --out runs/inner",
)

if __name__ == "__main__":
    COMMAND.run()
