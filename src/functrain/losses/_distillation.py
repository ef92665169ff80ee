"""A student learns from a teacher's predictions, which are either computed at each step or kept from before."""

from functools import partial

import torch
from torch import Tensor

from functrain import autodiff
from functrain._runtime.device import sent
from functrain._runtime.kernels import at_least_fp32
from functrain.errors import InputError
from functrain.losses._cross_entropy import head_cross_entropy, logits_at_once, summed_in_chunks
from functrain.losses._objectives import (
    Aux,
    Batch,
    TokenObjective,
    at_targets,
    can_branch_on,
    factors_and_penalty,
    head_factors,
    weighted_targets,
)
from functrain.models import LanguageModel
from functrain.models._head import Head, logits_of
from functrain.random import Key
from functrain.tree import Params, Scalar

TAUGHT = ("teacher_ids", "teacher_shares")
"""Under these keys a batch holds the teacher's likeliest tokens and their probabilities, as (batch, time, top)."""


def distillation(
    model: LanguageModel, teacher: LanguageModel, teacher_params: Params, weight: Scalar = 0.5, *, balance: float = 0.0
) -> TokenObjective[tuple[Tensor, Tensor, Aux]]:
    """Return the objective weight x KL(teacher || student) + (1 - weight) x the next-token loss.

    Both terms are over the same targets, and are reported as `kl` and `next_token_loss`. If the vocabularies differ in
    size, both distributions of the KL are over the ids that they share. The teacher runs with `teacher_params` and
    without dropout, and is never part of a state. `next_token` explains `balance`.
    """

    def objective(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor, Aux]:
        if teacher.vocab < model.vocab and can_branch_on(batch) and batch["inputs"].max() >= teacher.vocab:
            raise InputError(f"The data has token id {batch['inputs'].max()}, which the teacher's vocabulary lacks.")
        teacher_features, teacher_head = _run_teacher(teacher, teacher_params, batch)
        features, head, penalty = factors_and_penalty(model, params, batch, key, balance)
        targets, weights = weighted_targets(batch, features.device, model.vocab)

        # A chunk holds two sets of logits: the student's and the teacher's.
        losses_of = partial(_chunk_losses, head=head, teacher_head=teacher_head)
        kl, next_token_loss = summed_in_chunks(losses_of, 2 * model.vocab, features, teacher_features, targets, weights)

        loss, aux = _combine(kl, next_token_loss, weight, penalty)
        return loss, weights.sum(), aux

    return TokenObjective(objective)


def _run_teacher(teacher: LanguageModel, params: Params, batch: Batch) -> tuple[Tensor, Head]:
    # Without a graph the teacher runs on faster kernels, so it gets one only if a derivative may need it.
    may_be_differentiated = autodiff.transforms_active() or any(leaf.requires_grad for leaf in params.values())
    with torch.set_grad_enabled(may_be_differentiated and torch.is_grad_enabled()):
        return head_factors(teacher, params, batch, None)


def _chunk_losses(
    features: Tensor,
    teacher_features: Tensor,
    targets: Tensor,
    weights: Tensor,
    head: Head,
    teacher_head: Head,
) -> Tensor:
    """Return the summed KL and the summed next-token loss of some rows, as a tensor of two entries."""
    student_log_probs = logits_of(features, head).log_softmax(-1)
    teacher_logits = logits_of(teacher_features, teacher_head)
    next_token_losses = -student_log_probs.gather(-1, targets[:, None])[:, 0]

    shared_vocab = min(student_log_probs.shape[1], teacher_logits.shape[1])
    if shared_vocab < student_log_probs.shape[1]:
        student_log_probs = student_log_probs[:, :shared_vocab].log_softmax(-1)
    teacher_log_probs = teacher_logits[:, :shared_vocab].log_softmax(-1)
    del teacher_logits

    kls = (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(-1)
    return torch.stack([(kls * weights).sum(), (next_token_losses * weights).sum()])


def _combine(kl: Tensor, next_token_loss: Tensor, kl_weight: Scalar, penalty: Tensor | None) -> tuple[Tensor, Aux]:
    """Return the loss, and its two terms as metrics."""
    loss = kl_weight * kl + (1 - kl_weight) * next_token_loss
    if penalty is not None:
        loss = loss + penalty
    return loss, Aux({"kl": kl, "next_token_loss": next_token_loss})


@torch.no_grad()
def top_logits(teacher: LanguageModel, params: Params, batch: Batch, top: int) -> tuple[Tensor, Tensor]:
    """Return the teacher's `top` likeliest tokens at each target, and their probabilities scaled to add up to 1."""
    features, head = head_factors(teacher, params, batch, None)
    chunk_rows = max(1, logits_at_once(features.device) // teacher.vocab)
    tops = [logits_of(chunk, head).topk(top) for chunk in features.split(chunk_rows)]
    logits = torch.cat([chunk.values for chunk in tops])
    ids = torch.cat([chunk.indices for chunk in tops])
    return ids, logits.softmax(1)


def kept_distillation(
    model: LanguageModel, weight: Scalar = 0.5, *, balance: float = 0.0
) -> TokenObjective[tuple[Tensor, Tensor, Aux]]:
    """Return the objective of `distillation`, from the likeliest tokens that `data.with_top_logits` puts in a batch.

    The teacher's distribution is cut down to those tokens, and scaled to add up to 1. `weight` and `balance` mean what
    they do in `distillation`.
    """

    def objective(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor, Aux]:
        if any(name not in batch for name in TAUGHT):
            raise InputError("This batch has no teacher's tokens. Wrap the source in data.with_top_logits.")
        features, head, penalty = factors_and_penalty(model, params, batch, key, balance)
        targets, weights = weighted_targets(batch, features.device, model.vocab)
        teacher_ids, teacher_probs = _kept_distribution(batch, features.device, model.vocab)

        # For any token, -log p(token) = -log p(target) + logit(target) - logit(token). So the cross-entropy with the
        # teacher is the next-token loss plus the teacher's mean of that gap, which takes only these few logits.
        ids = torch.cat([targets[:, None], teacher_ids], 1)
        coefficients = torch.cat([teacher_probs.sum(1, keepdim=True), -teacher_probs], 1)
        next_token_loss = head_cross_entropy(features, head, targets, weights)
        if isinstance(head, Tensor):
            mean_gaps = (_weighted_row_sums(at_least_fp32(head), ids, coefficients) * features).sum(1)
            gaps = (weights * mean_gaps).sum()
        else:
            weighted = weights[:, None] * coefficients
            gaps = summed_in_chunks(partial(_weighted_logits, head=head), model.vocab, features, ids, weighted)
        negative_entropies = teacher_probs.xlogy(teacher_probs).sum(1)
        kl = next_token_loss + gaps + (weights * negative_entropies).sum()

        loss, aux = _combine(kl, next_token_loss, weight, penalty)
        return loss, weights.sum(), aux

    return TokenObjective(objective)


def _weighted_logits(features: Tensor, ids: Tensor, weights: Tensor, head: Head) -> Tensor:
    return (logits_of(features, head).gather(1, ids) * weights).sum()


def _kept_distribution(batch: Batch, device: torch.device, vocab: int) -> tuple[Tensor, Tensor]:
    """Return the teacher's tokens and probabilities at each target, renormalized over the student's `vocab`.

    A token that the student lacks gets a probability of zero, and some valid id so that it can be looked up.
    """
    ids, probs = (sent(at_targets(batch, batch[name].flatten(0, 1)), device) for name in TAUGHT)
    probs = torch.where(ids < vocab, probs, 0)
    return ids % vocab, probs / probs.sum(1, keepdim=True).clamp(min=1e-30)


def _weighted_row_sums(table: Tensor, ids: Tensor, coefficients: Tensor) -> Tensor:
    """Row i of the result is sum_j coefficients[i, j] x table[ids[i, j]]."""
    if autodiff.transforms_active():
        return (table[ids] * coefficients[..., None]).sum(1)
    return torch.nn.functional.embedding_bag(ids, table, per_sample_weights=coefficients.to(table.dtype), mode="sum")
