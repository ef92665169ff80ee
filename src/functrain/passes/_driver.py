"""The one driver: through the model a site at a time, with the changed model's stream and, if need be, the source's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from functrain import axes, masks, parallel
from functrain._runtime.heap import kept_heap
from functrain._runtime.paged import is_paged
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.models import Block, Branch, Bundle
from functrain.passes._experts import through_experts
from functrain.passes._head import refitted_head
from functrain.passes._site import NEEDS, Pass, Passes, Site, as_passes
from functrain.passes._stored import Changed, StoredBlocks
from functrain.passes._streams import Streams
from functrain.progress import bar
from functrain.quant._format import with_overlays
from functrain.train._donated import retire
from functrain.tree import Params

log = logging.getLogger("functrain")

OnBlock: TypeAlias = Callable[[int, Params], object]


class BlockDone(NamedTuple):
    """`by_block` yields this after each block."""

    blocks: int
    """How many are done."""
    bundle: Bundle
    notes: Params
    """All that the passes have noted so far."""


def run(
    bundle: Bundle,
    windows: Sequence[Batch],
    passes: Passes,
    *,
    sequential: bool = True,
    on_block: OnBlock | None = None,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = True,
) -> Bundle:
    """The model after `passes`, which are applied in order at each site, calibrated on the batches `windows`.

    Without `sequential`, a block's statistics are all taken before it changes, as in SparseGPT. Each finished block
    is kept in `folder`, and the same call then resumes there. With `donate`, each old leaf is freed once its block is
    done. Under `parallel.joined`, the ranks share the windows. Units that the masks call dead are sliced out
    first. The source keeps them with the weights that the params give them, so `refit` can make up for them.

    `on_block(count, notes)` is called after each block, also after one that was read from `folder`. It gets the number
    of finished blocks, and all that the passes have noted so far. It may raise to stop the run.
    """
    for done in by_block(
        bundle, windows, passes, sequential=sequential, folder=folder, donate=donate, progress=progress
    ):
        bundle = done.bundle
        if on_block:
            on_block(done.blocks, done.notes)
    return bundle


@torch.no_grad()
def by_block(
    bundle: Bundle,
    windows: Sequence[Batch],
    passes: Passes,
    *,
    sequential: bool = True,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = True,
) -> Iterator[BlockDone]:
    """`run`, as a generator that yields after each block."""
    method = as_passes(passes)
    needs, model, notes = {need for each in method for need in each.needs}, bundle.decoder, Params()
    take = axes.taker(model.axes, bundle.params, kept := masks.live_indices(bundle.masks))
    start, alive = ({k: take(k, x) for k, x in tree.items()} for tree in (bundle.params, masks.weights(bundle.masks)))
    params, streams = dict(start), Streams(bundle, windows, needs, sequential)
    stored = StoredBlocks(folder, bundle, windows, method, sequential) if folder else None
    tables = [_table(name) for name in ("embed", "head") if "tables" in needs and name in model.overlayable]

    with bar("Block", len(model.layout), visible=progress) as advance:
        for index, block in enumerate([*tables, *model.layout], -len(tables)):
            old, like = block.leaves(start), start["embed.weight"]
            if not (changed := stored and stored.read(index, like)):
                gathered = replace(bundle, model=model, params=params | parallel.whole(old))
                own = [each for each in method if index >= 0 or "tables" in each.needs]
                # A heap kept for longer, or for a model in memory, has holes that grow with the depth.
                with kept_heap(like, large=False) if is_paged(start) else nullcontext():
                    changed = _changed(gathered, parallel.whole(block.leaves(alive)), block, own, streams, index)
                if stored:
                    stored.write(index, changed)
                    changed = (is_paged(like) and stored.read(index, like)) or changed
                del gathered
            if (stacks := model.overlaid(params)) | changed.overlays != stacks:
                model = with_overlays(model, stacks | changed.overlays)
            params, alive = params | parallel.like(changed.params, like), alive | parallel.like(changed.masks, like)
            notes = notes | changed.notes
            if index < 0:
                continue
            streams.leave(index)
            for name in (name for name in old if donate and params[name] is not old[name]):
                retire(old[name])
            if index + 1 == len(model.layout) and "head" in needs and "residual" in kept:
                head = parallel.from_first(refitted_head(model, bundle.params, params, kept["residual"], streams))
                params |= masks.apply(None, {k: alive[k] for k in head if k in alive}, parallel.like(head, like))
            if index + 1 == len(model.layout) and streams.starved:
                _tell_of_experts(sum(streams.starved.values()), len(streams.starved))
            advance()
            yield BlockDone(index + 1, replace(bundle, model=model, params=params, masks=alive), notes)


def _tell_of_experts(starved: int, experts: int) -> None:
    said = f"{starved:,} of {experts:,} experts saw fewer calibration tokens than their matrices have inputs."
    log.info(f"{said} More windows would serve them better." if starved else said)


def _table(name: str) -> Block:
    """The embedding or the head, as a block with one site."""
    return Block(f"{name}.", (Branch("head", "final_norm", (name,), lambda _, x, __: x[0], "", (), None),))


def _changed(
    bundle: Bundle, alive: Params, block: Block, method: Sequence[Pass], streams: Streams, index: int
) -> Changed:
    """One block, after every pass at each of its sites."""
    model, params, notes = bundle.decoder, bundle.params, Params()
    entered, observe = params, streams.enter(model, params, index)
    for branch in block.branches:
        for names in (branch.readers, (branch.writer,)) if branch.writer else (branch.readers,):
            weight = torch.cat([model.overlays.weight(params, name) for name in names])
            site = Site(
                model, params, alive, branch, names, weight, cache(partial(observe, model, params, branch, names))
            )
            apply = partial(reduce, lambda site, each: _applied(each, site), method)
            site = through_experts(site, apply, streams.by_expert(site)) if branch.router else apply(site)
            new = {name: leaf for name, leaf in site.params.items() if leaf is not params.get(name)}
            if strays := new.keys() - block.leaves(new).keys():
                raise InputError(f"A pass at {names[0]} changed {min(strays)}, which is outside of that block.")
            if any(not name.startswith(f"{branch.writer}.") for name in new):
                streams.forget_channels()
            # From the first rank, so that a near tie falls the same way on nodes that round differently.
            new, alive, noted = parallel.from_first((new, block.leaves(site.masks), site.notes))
            model, params, notes = site.model, params | new, notes | noted
    own = {name: leaf for name, leaf in block.leaves(params).items() if leaf is not entered.get(name)}
    stacks = {name: stack for name, stack in model.overlaid(params).items() if f"{name}.".startswith(block.prefix)}
    return Changed(own, alive, stacks, notes)


def _applied(step: Pass, site: Site) -> Site:
    try:
        found = step.apply(site)
    except Exception as error:
        others = ", ".join(need for need in NEEDS[:3] if need not in step.needs)
        hint = f" Statistics for {others} are only taken if it lists them in `needs`." * bool(others)
        error.add_note(f"In the pass {step.name[:80]}, at {site.matrices[0]}.{hint}")
        raise
    if not isinstance(found, Site):
        raise InputError(f"The pass {step.name} returned {type(found).__name__}. It must return a site.")
    return found
