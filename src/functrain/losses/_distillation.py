"""Learning from a teacher's predictions."""

from collections.abc import Callable

import torch
from torch import Tensor

from functrain import autodiff
from functrain._runtime.device import sent
from functrain.autodiff import transforms_active
from functrain.errors import InputError
from functrain.losses._cross_entropy import at_least_fp32, cross_entropy, head_cross_entropy, logits_at_once
from functrain.losses._objectives import (
    Aux,
    Batch,
    TokenObjective,
    balanced_factors,
    head_factors,
    is_readable,
    logits_of,
    on_targets,
    weighted_targets,
)
from functrain.models import LanguageModel
from functrain.random import Key
from functrain.tree import Params, Scalar

TAUGHT = ("teacher_ids", "teacher_shares")


def distillation(
    model: LanguageModel, teacher: LanguageModel, teacher_params: Params, weight: Scalar = 0.5, *, balance: float = 0.0
) -> TokenObjective[tuple[Tensor, Tensor, Aux]]:
    """weight x KL(teacher || student) + (1 - weight) x the next-token loss, on the same targets.

    If the vocabularies differ in size, both distributions of the KL are over the ids that they share. The teacher runs
    without dropout, and is never part of a state. The two terms are reported as `kl` and `next_token_loss`.
    `next_token` explains `balance`. `teacher_params` are the teacher's weights.
    """

    def objective(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor, Aux]:
        if teacher.vocab < model.vocab and is_readable(batch) and batch["inputs"].max() >= teacher.vocab:
            raise InputError(f"The data has token id {batch['inputs'].max()}, which the teacher's vocabulary lacks.")
        # Without a graph the teacher runs on faster kernels, so it gets one only if a derivative may need it.
        differentiated = transforms_active() or any(leaf.requires_grad for leaf in teacher_params.values())
        with torch.set_grad_enabled(differentiated and torch.is_grad_enabled()):
            taught, teacher_head = head_factors(teacher, teacher_params, batch, None)
        features, head, penalty = balanced_factors(model, params, batch, key, balance)
        targets, weights = weighted_targets(batch, features.device, model.vocab)
        rows = max(1, logits_at_once(features.device) // 2 // model.vocab)
        # With several chunks, each one's logits are made again for the backward pass, so that only one's are held.
        terms: Callable[..., Tensor] = autodiff.remat(_terms) if len(features) > rows else _terms
        chunks = zip(*(x.split(rows) for x in (features, taught, targets, weights)), strict=True)
        kl, next_token = torch.stack([terms(*chunk, head, teacher_head) for chunk in chunks]).sum(0)
        return _weighed(kl, next_token, weight, penalty, weights)

    return TokenObjective(objective)


@torch.no_grad()
def top_logits(teacher: LanguageModel, params: Params, batch: Batch, top: int) -> tuple[Tensor, Tensor]:
    """For each target, the teacher's likeliest tokens, and their probabilities scaled to add up to 1."""
    features, head = head_factors(teacher, params, batch, None)
    chunks = features.split(max(1, logits_at_once(features.device) // teacher.vocab))
    logits, ids = map(torch.cat, zip(*(logits_of(chunk, head).topk(top) for chunk in chunks), strict=True))
    return ids, logits.softmax(1)


def kept_distillation(
    model: LanguageModel, weight: Scalar = 0.5, *, balance: float = 0.0
) -> TokenObjective[tuple[Tensor, Tensor, Aux]]:
    """`distillation` from the likeliest tokens that `data.with_top_logits` puts into each batch.

    The teacher's distribution is cut down to those tokens, and scaled to add up to 1. `weight` and `balance` are as
    there.
    """

    def objective(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor, Aux]:
        if not batch.keys() >= {*TAUGHT}:
            raise InputError("This batch has no teacher's tokens. Wrap the source in data.with_top_logits.")
        features, head, penalty = balanced_factors(model, params, batch, key, balance)
        targets, weights = weighted_targets(batch, features.device, model.vocab)
        ids, shares = (sent(on_targets(batch, batch[name].flatten(0, 1)), features.device) for name in TAUGHT)
        shares, ids = torch.where(ids < model.vocab, shares, 0), torch.cat([targets[:, None], ids % model.vocab], 1)
        shares = shares / shares.sum(1, keepdim=True).clamp(min=1e-30)
        # -log p of any token is that of the target plus the gap between their logits, so no other logit is needed.
        signed = torch.cat([shares.sum(1, keepdim=True), -shares], 1)
        if head is None:
            next_token = cross_entropy(features, targets, weights)
            gaps = (signed * features.gather(1, ids)).sum(1)
        else:
            next_token = head_cross_entropy(features, head, targets, weights)
            gaps = (_summed_rows(at_least_fp32(head), ids, signed) * features).sum(1)
        kl = next_token + (weights * (gaps + shares.xlogy(shares).sum(1))).sum()
        return _weighed(kl, next_token, weight, penalty, weights)

    return TokenObjective(objective)


def _summed_rows(table: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
    if transforms_active():
        return (table[ids] * factors[..., None]).sum(1)
    return torch.nn.functional.embedding_bag(ids, table, per_sample_weights=factors.to(table.dtype), mode="sum")


def _weighed(
    kl: Tensor, next_token: Tensor, weight: Scalar, penalty: Tensor | None, weights: Tensor
) -> tuple[Tensor, Tensor, Aux]:
    loss = weight * kl + (1 - weight) * next_token
    return loss if penalty is None else loss + penalty, weights.sum(), Aux({"kl": kl, "next_token_loss": next_token})


def _terms(
    features: Tensor, taught: Tensor, targets: Tensor, weights: Tensor, head: Tensor | None, teacher_head: Tensor | None
) -> Tensor:
    student, teacher = logits_of(features, head).log_softmax(-1), logits_of(taught, teacher_head)
    next_token = -student.gather(-1, targets[:, None])[:, 0]
    shared = min(student.shape[1], teacher.shape[1])
    student = student if shared == student.shape[1] else student[:, :shared].log_softmax(-1)
    teacher = teacher[:, :shared].log_softmax(-1)
    kl = (teacher.exp() * (teacher - student)).sum(-1)
    return torch.stack([(kl * weights).sum(), (next_token * weights).sum()])
