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
from functrain.models import Bundle
from functrain.models._adapters import LoRA, MaskedLoRA, TokenRows
from functrain.models._bundle import STORED_TYPES, unlearnt_tokens
from functrain.models._overlay import Overlay, matching, require_fitting
from functrain.quant._folding import fold
from functrain.quant._format import with_overlays
from functrain.random import Key

__all__ = ["Overlay", "add", "fold", "lora", "template_rows"]


def add(bundle: Bundle, overlay: Overlay, matrices: Sequence[str] = ("blocks.*",), *, key: Key | int = 0) -> Bundle:
    """The bundle with `overlay` on the matrices that match a glob, such as `"*.q"` or `"embed"`.

    `key` seeds its leaves. It goes under any quantizer, so that the export keeps its format. If it has leaves to train,
    the result's `frozen` has all of the model's own.
    """
    model, params, stacks = bundle.decoder, dict(bundle.params), bundle.decoder.overlaid(bundle.params)
    for name in _matching(bundle, matrices):
        stored, weight = params[f"{name}.weight"], model.overlays.computed(params, name)
        own_key = random.fold_in(random.key(key, weight.device), name)
        own = overlay.init(weight, own_key) if isinstance(overlay, Overlay) else {}
        require_fitting(params, name, overlay, own)
        params |= {f"{name}.{leaf}": parallel.like(value, stored) for leaf, value in own.items()}
        stacks[name] = tuple(sorted((*stacks.get(name, ()), overlay), key=lambda each: each.quantizes))
    plain = with_overlays(model, {}).axes.patterns if overlay.axes.keys() - set(overlay.frozen) else {}
    return replace(bundle, model=with_overlays(model, stacks), params=params, frozen=(*bundle.frozen, *plain))


def lora(
    bundle: Bundle,
    rank: int,
    *,
    alpha: float | None = None,
    matrices: Sequence[str] = ("blocks.*",),
    key: Key | int = 0,
) -> Bundle:
    """The same function, with a low-rank adapter on each of the `matrices`, and all else frozen.

    `alpha` is twice the `rank` by default. The update of a sparse matrix is masked, and that of a quantized one is
    rounded with it, so that `fold` and `save` keep the zeros and the format. The other frozen matrices go back to the
    type that they were stored in, where that loses nothing.
    """
    if rank < 1 or (alpha is not None and not alpha > 0):
        raise InputError(f"LoRA's rank and alpha must be above 0. They are {rank} and {alpha}.")
    model, sparse, names = bundle.decoder, masks.weights(bundle.masks), _matching(bundle, matrices)
    # On its grid, a small update would round away. The step cannot do this later, since these weights are frozen.
    params = quant.dithered(model, bundle.params, random.fold_in(random.key(key), "dither"))
    bundle = replace(bundle, params=masks.apply(model.axes, bundle.masks, params))
    for kind in (LoRA, MaskedLoRA):
        if own := [name for name in names if (f"{name}.weight" in sparse) == (kind is MaskedLoRA)]:
            bundle = add(bundle, kind(rank, 2 * rank if alpha is None else alpha), own, key=key)
    return replace(bundle, params=bundle.params | _as_stored(bundle))


def template_rows(bundle: Bundle) -> Bundle:
    """With the rows of the chat template's control tokens open to training, in a frozen embedding and head.

    That is only for a model that has not learnt this template, which shows in that its config does not stop at the end
    of a turn, and for tokens that were just added. Any other model comes back as it is.
    """
    frozen = [name for name in ("embed", "head") if f"{name}.weight" in bundle.frozen]
    if not (frozen and (tokens := unlearnt_tokens(bundle))):
        return bundle
    return replace(add(bundle, TokenRows(tokens), frozen), frozen=bundle.frozen)


def _matching(bundle: Bundle, matrices: Sequence[str]) -> list[str]:
    return matching(bundle.decoder.overlayable, [matrices] if isinstance(matrices, str) else matrices)


def _as_stored(bundle: Bundle) -> dict[str, torch.Tensor]:
    model, stacks, found = bundle.decoder, bundle.decoder.overlaid(bundle.params), {}
    for name in model.overlayable if model.config.gains else ():  # the gains tell the type of the stream
        if not any(overlay.quantizes for overlay in stacks.get(name, ())):
            narrow = (weight := bundle.params[f"{name}.weight"]).to(STORED_TYPES[bundle.stored_dtype])
            if weight.is_meta or torch.equal(parallel.whole(narrow).to(weight.dtype), parallel.whole(weight)):
                found[f"{name}.weight"] = narrow
    return found
