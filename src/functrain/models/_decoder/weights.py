"""The translation between a family's Hugging Face weights and our parameters."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from functrain import axes, parallel
from functrain.errors import InputError
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.families import family_of
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.model import Decoder
from functrain.tree import Params

_HEADS = ("lm_head.weight", "embed_out.weight")  # GPT-NeoX's has one name on disk and the other in memory


def stored_tensors(model: Decoder, in_memory: bool = False) -> Iterator[Stored]:
    """Yield each Hugging Face tensor of this model, with the leaves that it stacks.

    `in_memory` asks for the experts as transformers 5 holds them, and not as they are published.
    """
    config = model.config
    for module in family_of(model).modules:
        for i in range(config.layers if "{i}" in module.name else 1):
            is_mlp = module.parts[0].rpartition(".")[2] in ("gate", "up", "down")
            if is_mlp and config.layer(i).routed != (module.expert is not None):
                continue
            for suffix in (".weight", ".bias"):
                parts = tuple(part.format(i=i) + suffix for part in module.parts)
                if parts[0] not in model.axes.patterns:
                    continue
                stored = module._replace(parts=parts, transposed=module.transposed and suffix == ".weight")
                if in_memory and (module.expert or parts[0].endswith(".router.weight")):
                    yield from _in_memory(config.family, i, stored)
                elif module.expert == "each" and config.mixture:
                    for e in range(config.mixture.experts):
                        yield stored._replace(name=module.name.format(i=i, e=e) + suffix, expert=e)
                else:
                    yield stored._replace(name=module.name.format(i=i) + suffix)


def _in_memory(family: str, layer: int, stored: Stored) -> Iterator[Stored]:
    mlp, router = ("block_sparse_moe", "router") if family == "granitemoe" else ("mlp", "gate")
    prefix = f"model.layers.{layer}.{mlp}"
    block, kind, _ = stored.parts[0].rsplit(".", 2)
    if kind == "router":
        yield stored._replace(name=f"{prefix}.{router}.weight")
    elif kind == "gate":
        yield Stored(f"{prefix}.experts.gate_up_proj", (f"{block}.gate.weight", f"{block}.up.weight"), expert="all")
    elif kind == "down":
        yield stored._replace(name=f"{prefix}.experts.down_proj", expert="all")


def to_stock_weights(model: Decoder, params: Params) -> Params:
    """Convert `params`, or any tree of their shapes, to transformers' names and layout. A tied head is left out.

    Experts are as on disk, and Gemma's norm weights have 1 subtracted.
    """
    return {stored.name: hf_tensor(model, stored, params) for stored in stored_tensors(model)}


def hf_tensor(model: Decoder, stored: Stored, params: Params) -> Tensor:
    parts = [parallel.whole(params[part]) for part in stored.parts]
    if stored.expert is not None and model.config.mixture:
        parts = [part.unflatten(0, (model.config.mixture.experts, -1)) for part in parts]
        return torch.cat(parts, 1) if stored.expert == "all" else parts[0][stored.expert].clone()
    stacked = torch.cat(parts) if len(parts) > 1 else parts[0]
    if stored.by_head:
        stacked = rearrange(stacked, "(part h d) ... -> (h part d) ...", part=len(parts), d=model.config.head_dim)
    if stored.transposed:
        return stacked.T.contiguous()
    is_mask = not stacked.is_floating_point()
    return stacked - 1 if stored.less_one and not is_mask else stacked


def from_stock_weights(model: Decoder, weights: Mapping[str, Tensor], *, all_out_in: bool = False) -> Params:
    """Return fp32 parameters from `weights`, a Hugging Face ("stock") state dict that must fit the config exactly.

    `all_out_in` says that every matrix is stored as (out, in), even where transformers stores it transposed.
    """
    params = dict(leaves_from_hf(model, weights, all_out_in))
    return {name: params[name] for name in model.axes.patterns}


def tied_as_stored(model: Decoder, weights: Mapping[str, Tensor]) -> Decoder:
    """Return the model untied if `weights` have a head that differs from the embedding, as transformers does."""
    if not model.config.tied:
        return model
    stored_embedding = next(stored for stored in stored_tensors(model) if stored.parts == ("embed.weight",))
    embedding = _name_in(weights, model, stored_embedding)
    head = next((name for name in _HEADS if name in weights), None)
    if head is None or embedding in (None, head) or _are_equal(weights[head], weights[str(embedding)]):
        return model
    return replace(model, config=replace(model.config, tied=False))


def _name_in(weights: Mapping[str, Tensor], model: Decoder, stored: Stored) -> str | None:
    """Return the name that a tensor has in these weights, if they have it."""
    spellings = [stored.name, stored.name.removeprefix(family_of(model).trunk)]
    if stored.parts == ("head.weight",):
        spellings = list(_HEADS)
    elif stored.parts == ("embed.weight",) and model.config.tied:  # a file may hold either one of a tied pair
        spellings += _HEADS
    return next((name for name in spellings if name in weights), None)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(parallel.whole(one).float(), parallel.whole(other).float())


def stored_by_leaf(model: Decoder, names: Iterable[str]) -> dict[str, list[Stored]]:
    """Return, for each leaf, the tensors that hold it in a file with these `names`."""
    by_leaf = defaultdict(list)
    for stored in _stored_in(model, names):
        for part in stored.parts:
            by_leaf[part].append(stored)
    return by_leaf


def _stored_in(model: Decoder, names: Iterable[str]) -> Iterator[Stored]:
    return stored_tensors(model, in_memory=any(name.endswith(".gate_up_proj") for name in names))


def leaves_from_hf(
    model: Decoder, weights: Mapping[str, Tensor], all_out_in: bool, only: Sequence[Stored] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Do `from_stock_weights` a leaf at a time, so that a rank can keep its own rows and drop the rest.

    With `only`, it reads just those tensors.
    """
    config = model.config
    size_of = fresh_sizes(config)
    ignored = family_of(model).ignored
    unread = set() if only else {name for name in weights if not re.search(ignored, name)}
    experts_so_far = defaultdict(list)
    for stored in only or _stored_in(model, unread):
        name = _name_in(weights, model, stored)
        if name is None:
            raise InputError(f"The weights lack {stored.name}, which the model's config calls for.")
        experts = config.mixture.experts if config.mixture and stored.expert is not None else 1
        shapes = [axes.shape(model.axes, part, size_of) for part in stored.parts]
        heights = [shape[0] // experts for shape in shapes]
        is_transposed = stored.transposed and not all_out_in

        tensor = parallel.whole(weights[name])
        expected = (sum(heights), *shapes[0][1:])
        if stored.expert == "all":
            expected = (experts, *expected)
        if is_transposed:
            expected = expected[::-1]
        if tensor.shape != expected:
            raise InputError(f"{name} has shape {tuple(tensor.shape)} in the file, and {expected} in the model.")
        unread.discard(name)

        # The experts are stored one by one, so the leaf is built only once its last expert has been read.
        if isinstance(stored.expert, int):
            experts_so_far[stored.parts].append(tensor)
            if stored.expert + 1 < experts:
                continue
            tensor = torch.stack(experts_so_far.pop(stored.parts))
        if stored.by_head:
            tensor = rearrange(tensor, "(h part d) ... -> (part h d) ...", part=len(heights), d=config.head_dim)
        row_dim = 0 if stored.expert is None else 1
        pieces = (tensor.T if is_transposed else tensor).split(heights, row_dim)
        for part, shape, piece in zip(stored.parts, shapes, pieces, strict=True):
            # The leaf gets its own memory, because a view of the stored tensor could not be donated.
            leaf = torch.empty(shape, dtype=torch.float32, device=piece.device)
            leaf.view(piece.shape).copy_(piece)
            yield part, leaf + 1 if stored.less_one else leaf

        if config.tied and stored.parts == ("embed.weight",):
            for head in unread.intersection(_HEADS):
                if not _are_equal(weights[head], tensor):
                    raise InputError(f"{head} differs from the embedding, though the config has tie_word_embeddings.")
                unread.discard(head)
    if unread:
        raise InputError(f"The weights hold {min(unread)}, for which the model's config has no place.")
