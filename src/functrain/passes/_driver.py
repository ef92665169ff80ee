"""The one driver, which takes a list of passes through a model, a site at a time."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain import axes, masks, parallel
from functrain._runtime.heap import kept_heap
from functrain._runtime.paged import is_paged
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.models import Bundle, Group, Model, ModuleLM
from functrain.models._bundle import model_of
from functrain.models._decoder.model import as_decoder
from functrain.models._protocol import starting_with
from functrain.passes._experts import through_experts
from functrain.passes._head import refitted_head
from functrain.passes._original import Original
from functrain.passes._site import NEEDS, Pass, Passes, Site, as_passes
from functrain.passes._stored import Changed, StoredBlocks, identity_of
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
    """So many blocks are done."""
    bundle: Bundle
    notes: Params
    """This is all that the passes have noted so far."""


class Variant(NamedTuple):
    """`run_each` makes a model from each variant, by applying its `passes` to its `bundle`."""

    bundle: Bundle
    passes: Passes
    table_labels: Mapping[str, str] = MappingProxyType({})
    """Variants that give a table, such as `embed`, the same label promise to change it alike, so they share it."""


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
    """Return the model after `passes`, which are applied in order at each site, and calibrated on `windows`.

    Without `sequential`, all statistics of a block are taken before any of its matrices changes, as in SparseGPT. Each
    finished block is saved in `folder`, and repeating the call resumes after the saved blocks. With `donate`, each old
    leaf is freed once its block is done. Under `parallel.joined`, the windows are split among the ranks.

    Units that the masks mark as dead are sliced out first. The original model, which supplies the targets, keeps those
    units with their weights from the params, so `refit` can compensate for their removal.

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
    """Do what `run` does, as a generator that yields after each block."""
    folders = {"": Path(folder)} if folder else {}
    for _, done in in_step({"": Variant(bundle, passes)}, windows, sequential, folders, donate, progress, None):
        yield done[""]


@torch.no_grad()
def in_step(
    variants: Mapping[str, Variant],
    windows: Sequence[Batch],
    sequential: bool,
    folders: Mapping[str, Path],
    donate: bool,
    progress: bool,
    failures: dict[str, InputError] | None,
) -> Iterator[tuple[int, dict[str, BlockDone]]]:
    """Take the variants through each block in turn. Yield the number of finished blocks, and each variant's result.

    A variant that raises an `InputError` is added to `failures`, and the others go on. If that is None, it is raised.
    """
    depths = {len(model_of(variant.bundle).blocks) for variant in variants.values()}
    if len(depths) != 1:
        raise InputError("Name at least one variant. The models of all variants need the same number of blocks.")
    depth = depths.pop()
    has_several = len(variants) > 1
    identities = {name: identity_of(variants[name].bundle) if folders or has_several else "" for name in variants}
    originals = _originals(variants, identities, windows)
    walks = {
        name: _walk(variant, originals[name], windows, sequential, folders.get(name), identities[name], has_several)
        for name, variant in variants.items()
    }
    with bar("Block", depth, visible=progress) as advance:
        for index in range(depth):
            done: dict[str, BlockDone] = {}
            old_leaves: list[Params] = []
            for name in list(walks):
                try:
                    done[name], old = next(walks[name])
                    old_leaves.append(old)
                except InputError as error:
                    if failures is None:
                        raise
                    log.warning("%s cannot be made: %s", name, error)
                    failures[name] = error.with_traceback(None)  # Its frames would hold on to the block's tensors.
                    del walks[name]
            if not done:
                return
            for original in dict.fromkeys(originals[name] for name in done):
                original.leave(index)
            if donate:
                _free_replaced(old_leaves, [block.bundle.params for block in done.values()])
            advance()
            yield index + 1, done


def _originals(
    variants: Mapping[str, Variant], identities: Mapping[str, str], windows: Sequence[Batch]
) -> dict[str, Original]:
    """Return each variant's original. Variants share one if their models compute the same, bit for bit."""
    distinct: dict[Hashable, Original] = {}
    originals = {}
    for name, variant in variants.items():
        model = model_of(variant.bundle)
        key = (identities[name], repr(model.overlaid(variant.bundle.params)), getattr(model, "dtype", None))
        if key in distinct:
            distinct[key].is_shared = True
        else:
            distinct[key] = Original(variant.bundle, windows)
        originals[name] = distinct[key]
    return originals


def _walk(
    variant: Variant,
    original: Original,
    windows: Sequence[Batch],
    sequential: bool,
    folder: Path | None,
    identity: str,
    waits: bool,
) -> Iterator[tuple[BlockDone, Params]]:
    """Change one variant. After each block, yield the result so far and that block's old leaves.

    The caller moves the `original` on. `waits` says that other variants take their turns between the blocks.
    """
    bundle = variant.bundle
    method = as_passes(variant.passes)
    needs = {need for step in method for need in step.needs}
    model = model_of(bundle)
    model.require_calibration()
    parts = _parts(model, with_tables="tables" in needs)

    live_indices = masks.live_indices(bundle.masks)
    take = axes.taker(model.axes, bundle.params, live_indices)
    start = {name: take(name, leaf) for name, leaf in bundle.params.items()}
    alive = {name: take(name, mask) for name, mask in masks.weights(bundle.masks).items()}
    params = dict(start)
    model = model.fitted_to(start)
    if "blocks" in live_indices and isinstance(model, ModuleLM):
        model = replace(model, skipped=frozenset(range(len(model.blocks))) - set(live_indices["blocks"].tolist()))
    notes: Params = {}
    refits_head = "head" in needs and "residual" in live_indices
    if refits_head:
        as_decoder(model, "Refitting the head after a cut")

    streams = Streams(original, windows, needs, sequential)
    stored = StoredBlocks(folder, identity, windows, method, sequential) if folder else None
    for part in parts:
        old = part.leaves(start)
        like = model.placed_like(params)
        label = variant.table_labels.get(part.groups[0].matrices[0]) if part.is_table else None
        changed = original.tables.get((part.prefix, label)) if label else None
        if changed is None:
            changed = stored.read(part.index, like) if stored else None
            if changed is None:
                # Freed memory is kept for reuse only within one block of a paged model. If it were kept for longer, or
                # for a model that is in memory, the heap's fragmentation would grow with the depth.
                gathered = params | parallel.whole(old)
                with kept_heap(like, large=False) if is_paged(start) else nullcontext():
                    changed = _change(part, model, gathered, parallel.whole(part.leaves(alive)), method, streams)
                del gathered
                changed = _saved(changed, part.index, stored, like)
            changed = changed._replace(params=parallel.like(changed.params, like))
            changed = changed._replace(masks=parallel.like(changed.masks, like))
        if label:
            original.tables[part.prefix, label] = changed

        stacks = model.overlaid(params)
        if stacks | changed.overlays != stacks:
            model = with_overlays(model, stacks | changed.overlays)
        params = params | changed.params
        alive = alive | changed.masks
        notes = notes | changed.notes
        if part.is_table:
            continue

        is_last = part is parts[-1]
        if waits and not is_last:
            streams.catch_up(model, params, part.index)
        if is_last and refits_head:
            head = refitted_head(model, bundle.params, params, live_indices["residual"], streams)
            head = parallel.like(parallel.from_first(head), like)
            params |= masks.apply(None, {name: alive[name] for name in head if name in alive}, head)
        if is_last and streams.starved:
            _log_starved_experts(sum(streams.starved.values()), len(streams.starved))
        yield BlockDone(part.index + 1, replace(bundle, model=model, params=params, masks=alive), notes), old


def _saved(changed: Changed, index: int, stored: StoredBlocks | None, like: Tensor) -> Changed:
    """Save a part if there is a folder. That of a paged model is read back, so that its file backs its tensors."""
    if stored is None:
        return changed
    stored.write(index, changed)
    return (stored.read(index, like) if is_paged(like) else None) or changed


class _Part(NamedTuple):
    """The driver changes and stores a part at a time. That is a block, or with a negative `index` a table."""

    index: int  # type: ignore[assignment]
    prefix: str
    groups: Sequence[Group]

    @property
    def is_table(self) -> bool:
        return self.index < 0

    def leaves(self, tree: Params) -> Params:
        return starting_with(self.prefix, tree)


def _parts(model: Model, with_tables: bool) -> list[_Part]:
    tables = model.tables if with_tables else ()
    parts = [_Part(index, f"{name}.", [Group((name,))]) for index, name in enumerate(tables, -len(tables))]
    for index, groups in enumerate(model.blocks):
        prefix = model.prefix(index)
        if strays := [name for group in groups for name in group.matrices if not name.startswith(prefix)]:
            raise InputError(f"{strays[0]} is in block {index}, so its name must start with that `prefix`, {prefix}")
        parts.append(_Part(index, prefix, groups))
    return parts


def _change(
    part: _Part, model: Model, params: Params, alive: Params, method: Sequence[Pass], streams: Streams
) -> Changed:
    """Apply every pass at each site of a part, whose leaves in `params` and masks `alive` have all their rows."""
    steps = [step for step in method if not part.is_table or "tables" in step.needs]
    before = params
    notes: Params = {}
    observe = streams.enter(model, params, part.index)
    for group in part.groups:
        first = group.matrices[0]
        branch = model.branch_of(first)
        weights = [model.overlays.weight(params, name) for name in group.matrices]
        weight = weights.pop() if part.is_table else torch.cat(weights)  # A table may be too large to copy.
        del weights
        site = Site(model, params, alive, branch, group.matrices, weight, cache(partial(observe, model, params, group)))
        if branch and branch.router:
            site = through_experts(site, partial(_apply_all, steps), streams.by_expert(site))
        else:
            site = _apply_all(steps, site)

        new = _replaced_leaves(params, site.params)
        if strays := new.keys() - part.leaves(new).keys():
            raise InputError(f"A pass at {first} changed {min(strays)}, which is outside of that block.")
        if not all(name.startswith(f"{first}.") for name in new):
            streams.forget_kept_inputs()
        # All ranks use rank 0's result. Nodes that round differently could otherwise break a near tie differently.
        new, alive, site_notes = parallel.from_first((new, part.leaves(site.masks), site.notes))
        model = site.model
        params = params | new
        notes = notes | site_notes

    stacks = {name: stack for name, stack in model.overlaid(params).items() if f"{name}.".startswith(part.prefix)}
    return Changed(_replaced_leaves(before, part.leaves(params)), alive, stacks, notes)


def _replaced_leaves(before: Params, after: Params) -> Params:
    return {name: leaf for name, leaf in after.items() if leaf is not before.get(name)}


def _apply_all(steps: Sequence[Pass], site: Site) -> Site:
    for step in steps:
        site = _apply(step, site)
    return site


def _apply(step: Pass, site: Site) -> Site:
    try:
        result = step.apply(site)
    except Exception as error:
        note = f"In the pass {step.name[:80]}, at {site.matrices[0]}."
        if unlisted := [need for need in NEEDS[:3] if need not in step.needs]:
            note += f" Statistics for {', '.join(unlisted)} are only taken if it lists them in `needs`."
        error.add_note(note)
        raise
    if not isinstance(result, Site):
        raise InputError(f"The pass {step.name} returned {type(result).__name__}. It must return a site.")
    return result


def _free_replaced(old_leaves: Iterable[Params], results: Sequence[Params]) -> None:
    """Free each old leaf that no variant's result still has."""
    for old in old_leaves:
        for name, leaf in old.items():
            if all(params.get(name) is not leaf for params in results):
                retire(leaf)


def _log_starved_experts(starved: int, experts: int) -> None:
    message = f"{starved:,} of {experts:,} experts saw fewer calibration tokens than their matrices have inputs."
    log.info(f"{message} More windows would serve them better." if starved else message)
