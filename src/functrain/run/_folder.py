"""The run folder's lock and checkpoints."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from functrain import parallel, tree
from functrain._runtime.paged import is_paged
from functrain.errors import InputError
from functrain.io._checkpoint import Place, Whole, saved_places, stored_state
from functrain.run._config import CONFIG, RunConfig, require_run_folder, write_config
from functrain.run._metrics import METRICS
from functrain.run._stages import blocks_folder
from functrain.train import TrainState
from functrain.train._donated import retire
from functrain.tree import Tree

_LOCK = ".lock"
_LOCKED: ContextVar[Path | None] = ContextVar("locked run folder", default=None)


@parallel.once
def places(out: Path) -> list[Place]:
    return list(saved_places(out / "checkpoints"))


@contextmanager
def locked(out: str | Path) -> Iterator[None]:
    """Hold the run folder `out` against other processes, for work that comes before or between calls of `fit`.

    If no run begins there, a mistake leaves nothing behind.
    """
    with exclusive(Path(out)):
        token = _LOCKED.set(Path(out).resolve())
        try:
            yield
        finally:
            _LOCKED.reset(token)


@contextmanager
def exclusive(out: Path) -> Iterator[None]:
    """Lock the run folder against other processes, unless the caller already holds it through `locked`."""
    if _LOCKED.get() == out.resolve():
        yield
        return
    lock = FileLock(out / _LOCK, timeout=0)

    @parallel.once
    def acquire() -> tuple[list[Path], set[Path]]:
        """Return the folders that it made, and what was in `out` before."""
        require_run_folder(out)
        made = [path for path in (out, *out.parents) if not path.exists()]
        try:
            out.mkdir(parents=True, exist_ok=True)
            entries = set(out.iterdir())
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is working in {out}. Wait for it, or name another `out`.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}. Name another `out`.") from error
        return made, entries

    made, entries = acquire()
    refused = False
    try:
        yield
    except InputError:
        refused = True
        raise
    finally:
        if parallel.rank() == 0 and not (out / CONFIG).exists():
            # After any other failure, the text that the model has written is worth resuming from.
            _remove(set(out.iterdir()) - entries if refused else {out / _LOCK}, made)
        lock.release()


def _remove(entries: set[Path], empty_folders: list[Path]) -> None:
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            with suppress(OSError):
                entry.unlink()
    with suppress(OSError):
        for folder in empty_folders:
            folder.rmdir()


@contextmanager
def claimed(out: Path, config: RunConfig) -> Iterator[None]:
    """Write this run's config into a new folder, so that work done before the first checkpoint can be resumed.

    If a user's mistake ends the run before it has made progress, the files are removed again.
    """
    is_new = not parallel.once(Path.exists)(out / CONFIG)
    if is_new:
        write_config(out, config, 0)
        parallel.once(Path.touch)(out / METRICS)
    try:
        yield
    except Exception as error:
        worth_keeping = blocks_folder(out).exists() and not isinstance(error, InputError)
        if is_new and not worth_keeping and parallel.rank() == 0 and not _has_progress(out):
            shutil.rmtree(out / "checkpoints", ignore_errors=True)
            for name in (METRICS, CONFIG):
                (out / name).unlink()
        raise


def _has_progress(out: Path) -> bool:
    return bool((out / METRICS).stat().st_size or saved_places(out / "checkpoints"))


def restored(saved: Whole, template: TrainState, own_params: bool, donate: bool) -> TrainState:
    """Return the saved values, in the template's node types, on its device and sharded as it is.

    Masks and shapes are the checkpoint's own, and with `own_params` so are the names of the parameters.
    """
    device = template.step.device
    shard = parallel.is_sharded(template.params)
    paged = is_paged(template.params)
    if donate:
        release(template)  # first, so that there are never two states
    state = stored_state(saved.folder, saved.manifest, device, shard, paged=paged)
    edited = own_params or saved.place.stage > 1
    if edited and isinstance(template.params, dict) and template.params.keys() - state.params.keys():
        return state  # leaves have gone, as with whole blocks, and so has the optimizer's state for them
    template = template._replace(masks={}, params=state.params if own_params else template.params)
    stored = tree.named(state._replace(masks={}))
    if unmatched := stored.keys() ^ tree.named(template).keys():
        raise InputError(f"{saved.folder} belongs to a different run: only one of the two states has {min(unmatched)}.")
    result: TrainState = tree.map_named(lambda name, leaf: parallel.like(stored[name], leaf), template)
    return result._replace(masks=state.masks)


def release(state: Tree, but: Tree = ()) -> None:
    """Free the leaves of a donated `state` that has been replaced, except those that are also in `but`.

    They must be freed explicitly, since the caller of `fit` still refers to that state.
    """
    kept = {id(leaf) for leaf in tree.leaves(but)}
    for leaf in tree.leaves(state):
        if id(leaf) not in kept:
            retire(leaf)


@parallel.once
def discard_checkpoints(out: Path, *, after: Place, keep: int | None = None) -> None:
    """Remove the checkpoints beyond `after`, which are damaged, and all but the newest `keep` of the rest."""
    saved = saved_places(out / "checkpoints")
    whole = [place for place in saved if place <= after]
    for place in saved.keys() - set(whole[-keep:] if keep else whole):
        saved[place].rename(saved[place].with_name(f".{place.name}.gone"))  # so that a kill leaves no half of it
    for leftover in out.glob("checkpoints/.*step-*"):
        shutil.rmtree(leftover)
