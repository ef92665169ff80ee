"""These options choose what `finetune` trains: the model or a LoRA, and the embeddings of a new chat template."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import functrain as ft
from functrain_recipes.command_line.values import Amount, Count
from functrain_recipes.options.model import is_fresh

log = logging.getLogger("functrain")


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    lora_rank: Count | None = None
    """Train a LoRA adapter of this rank, and freeze the model."""
    lora_alpha: Amount | None = None
    """The update is scaled by this over the rank. By default twice the rank."""
    lora_matrices: tuple[str, ...] = ()
    """Any of q, k, v, o, gate, up and down, the model's own names such as in_proj_qkv, or globs such as 'blocks.2?.*'.
    By default the matrices of all blocks."""
    train_embeddings: bool = False
    """Train the token and position embeddings too, and with them a tied head."""
    train_template_rows: bool = True
    """Even if the embedding is frozen, train its rows for the chat template's tokens if the model has not learnt
    them."""


def check(options: LoraOptions) -> None:
    if not options.lora_rank and (options.lora_alpha is not None or options.lora_matrices):
        raise ft.InputError("--lora-alpha and --lora-matrices shape an adapter, so they need a --lora-rank.")


def require_matrices(options: LoraOptions, base: ft.Bundle) -> None:
    """Raise before any long work if the model lacks a matrix that is to be adapted."""
    if options.lora_rank:
        ft.overlays.lora_matrices(base, options.lora_matrices or None)


def trainable(options: LoraOptions, base: ft.Bundle, *, key: int = 0, in_template: bool = False) -> ft.Bundle:
    """Return the model with its overlays, and with all that is not trained in its `frozen`."""
    embeddings = [name for name in base.model.embeddings if name in base.params]
    if options.lora_rank:
        tables = [name for name in (*embeddings, "head.weight") if name in base.params]
        trained_tables = {name: base.params[name] for name in tables} if options.train_embeddings else {}
        matrices = options.lora_matrices or None
        base = ft.overlays.lora(base, options.lora_rank, alpha=options.lora_alpha, matrices=matrices, key=key)
        frozen = tuple(name for name in base.frozen if name not in trained_tables)
        base = replace(base, params=base.params | trained_tables, frozen=frozen)
    elif not options.train_embeddings:
        base = replace(base, frozen=(*base.frozen, *embeddings))
    with_rows = ft.overlays.template_rows(base) if in_template and options.train_template_rows else base
    if with_rows is not base:
        log.info("The model has not learnt this chat template, so the rows of its control tokens are trained too.")
    return with_rows


def adapter_base(model: str, tuned: ft.Bundle, *, restored: bool) -> str | None:
    """Return the name of the model that PEFT can put the adapter on. If there is none, it says why.

    `model` is the name that was loaded, and `restored` says that a state file then replaced its weights.
    """
    source = Path(model).expanduser()
    is_run = (source / "metrics.jsonl").exists()
    if is_run:
        source = source / "model"
    is_gguf_or_file = source.is_file() or (is_run and not source.is_dir())
    has_other_weights = restored or (source / "adapter_config.json").exists()

    obstacle = ft.io.adapter_obstacle(tuned)
    if not obstacle and (is_fresh(model) or is_gguf_or_file or has_other_weights):
        obstacle = "no model folder holds its base"
    if obstacle:
        log.warning(f"PEFT cannot express this adapter: {obstacle}. The run writes the merged model alone.")
        return None
    return str(source.resolve()) if source.exists() else model
