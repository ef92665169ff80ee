"""Overlays change how a matrix is computed, from leaves of their own: a quantizer, an adapter, or an idea of yours.

They stack, and cutting, sharding, checkpoints and export work for all of them.

>>> small = add(ft.load("tiny-llama"), ft.quant.Quantizer("int8", "row"), ["embed", "*.down"])
>>> small.frozen
('blocks.0.down.int8_step', 'blocks.1.down.int8_step', 'embed.int8_step')
>>> tuned = lora(ft.load("tiny-llama"), rank=4, matrices=["blocks.0.q"])
>>> [name for name in tuned.params if name not in tuned.frozen], template_rows(tuned) is tuned
(['blocks.0.q.lora_a', 'blocks.0.q.lora_b'], True)
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from functrain import masks, parallel, quant, random
from functrain.errors import InputError
from functrain.models import Bundle, Model
from functrain.models._adapters import LoRA, MaskedLoRA, TokenRows
from functrain.models._bundle import STORED_TYPES, model_of, unlearnt_tokens
from functrain.models._lora_matrices import lora_matrices as matrices_named
from functrain.models._overlay import Overlay, matching, require_compatible
from functrain.quant._folding import fold
from functrain.quant._format import with_overlays
from functrain.random import Key
from functrain.tree import Params

__all__ = ["Overlay", "add", "fold", "lora", "lora_matrices", "template_rows"]


def add(bundle: Bundle, overlay: Overlay, matrices: Sequence[str] | None = None, *, key: Key | int = 0) -> Bundle:
    """Return the bundle with `overlay` on the matrices that match a glob, such as `"*.q"` or `"embed"`.

    By default the overlay goes on all matrices of the blocks. `key` seeds the overlay's leaves. The overlay is applied
    before any quantizer, so that the export keeps its format. If the overlay has leaves to train, all of the model's
    own leaves become `frozen`.
    """
    model = model_of(bundle)
    params = dict(bundle.params)
    stacks = model.overlaid(params)
    for name in _matching(bundle, matrices):
        weight = model.overlays.computed(params, name)
        matrix_key = random.fold_in(random.key(key, weight.device), name)
        leaves = overlay.init(weight, matrix_key) if isinstance(overlay, Overlay) else {}
        require_compatible(params, name, overlay, leaves)
        for short_name, leaf in leaves.items():
            params[f"{name}.{short_name}"] = parallel.like(leaf, params[f"{name}.weight"])
        stack = (*stacks.get(name, ()), overlay)
        stacks[name] = tuple(sorted(stack, key=lambda layer: layer.quantizes))

    frozen = bundle.frozen
    if overlay.axes.keys() - set(overlay.frozen):
        frozen = (*frozen, *model.plain_leaves(bundle.params))
    return replace(bundle, model=with_overlays(model, stacks), params=params, frozen=frozen)


def lora(
    bundle: Bundle,
    rank: int,
    *,
    alpha: float | None = None,
    matrices: Sequence[str] | None = None,
    key: Key | int = 0,
) -> Bundle:
    """Return the same function with a low-rank adapter on each of the `matrices`, and all else frozen.

    `lora_matrices` says how those are named. By default `alpha` is twice the `rank`. The update of a sparse matrix is
    masked, and that of a quantized one is rounded with it, so that `fold` and `save` keep the zeros and the format. The
    other frozen matrices go back to the type that they were stored in, where that loses nothing.
    """
    if rank < 1 or (alpha is not None and not alpha > 0):
        raise InputError(f"LoRA's rank and alpha must be above 0. They are {rank} and {alpha}.")
    alpha = 2 * rank if alpha is None else alpha
    model = model_of(bundle)
    names = lora_matrices(bundle, matrices)
    weight_masks = masks.weights(bundle.masks)
    dense = [name for name in names if f"{name}.weight" not in weight_masks]
    sparse = [name for name in names if f"{name}.weight" in weight_masks]

    # If quantized weights sat exactly on their grid points, rounding would erase a small update. They are dithered
    # here, because the training step cannot change them once they are frozen.
    params = quant.dithered(model, bundle.params, random.fold_in(random.key(key), "dither"))
    bundle = replace(bundle, params=masks.apply(model.axes, bundle.masks, params))
    if dense:
        bundle = add(bundle, LoRA(rank, alpha), dense, key=key)
    if sparse:
        bundle = add(bundle, MaskedLoRA(rank, alpha), sparse, key=key)
    return replace(bundle, params=bundle.params | _in_stored_type(bundle))


def lora_matrices(bundle: Bundle, names: Sequence[str] | None = None) -> list[str]:
    """Return the matrices of `bundle` that `lora` adapts for these `names`. A name that matches none is refused.

    A name is a glob, the end of a matrix's name such as `in_proj_qkv`, or one of q, k, v, o, gate, up and down. Those
    mean the same in every family, with or without `_proj`, and choose all of a matrix that fuses several.

    The default is all matrices of the blocks, but for those of a Mamba layer that its GPU kernel reads directly.
    """
    model_of(bundle).require_gradients()
    return matrices_named(model_of(bundle), [names] if isinstance(names, str) else names)


def template_rows(bundle: Bundle) -> Bundle:
    """Return the model with its chat template's control tokens made trainable in a frozen embedding and head.

    This applies to tokens that were just added, and to a model that has not learnt the template, which is recognized by
    its config not listing the end-of-turn token as an EOS. Any other model is returned unchanged.
    """
    tables = bundle.model.tables if isinstance(bundle.model, Model) else ()
    frozen_tables = [name for name in ("embed", "head") if name in tables and f"{name}.weight" in bundle.frozen]
    tokens = unlearnt_tokens(bundle) if frozen_tables else ()
    if not tokens:
        return bundle
    return replace(add(bundle, TokenRows(tokens), frozen_tables), frozen=bundle.frozen)


def _matching(bundle: Bundle, globs: Sequence[str] | None) -> list[str]:
    model = model_of(bundle)
    if globs is None:
        return model.in_blocks
    return matching(model.overlayable, [globs] if isinstance(globs, str) else globs)


def _in_stored_type(bundle: Bundle) -> Params:
    """Return the unquantized matrices cast to the bundle's `stored_dtype`, leaving out any that the cast changes."""
    model = model_of(bundle)
    stacks = model.overlaid(bundle.params)
    narrowed = {}
    for name in model.narrowable:
        if any(overlay.quantizes for overlay in stacks.get(name, ())):
            continue
        weight = bundle.params[f"{name}.weight"]
        narrow = weight.to(STORED_TYPES[bundle.stored_dtype])
        if weight.is_meta or torch.equal(parallel.whole(narrow).to(weight.dtype), parallel.whole(weight)):
            narrowed[f"{name}.weight"] = narrow
    return narrowed
