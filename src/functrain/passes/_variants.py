"""Several variants of one model, from one pass of the original through its blocks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from functrain.errors import InputError
from functrain.losses import Batch
from functrain.models import Bundle
from functrain.passes._driver import OnBlock, Variant, in_step


class Results(Mapping[str, Bundle]):
    """This maps each variant's name to its model. Reading one that could not be made raises its `InputError`."""

    def __init__(self, outcomes: Mapping[str, Bundle | InputError]) -> None:
        self._outcomes = outcomes

    @property
    def failures(self) -> dict[str, InputError]:
        """These are the errors of the variants that could not be made."""
        return {name: outcome for name, outcome in self._outcomes.items() if isinstance(outcome, InputError)}

    def __getitem__(self, name: str) -> Bundle:
        outcome = self._outcomes[name]
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def __contains__(self, name: object) -> bool:
        return name in self._outcomes

    def __iter__(self) -> Iterator[str]:
        return iter(self._outcomes)

    def __len__(self) -> int:
        return len(self._outcomes)


def run_each(
    variants: Mapping[str, Variant],
    windows: Sequence[Batch],
    *,
    sequential: bool = True,
    on_block: OnBlock | None = None,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = True,
) -> Results:
    """Return what `run` gives for each of the `variants`, bit for bit, calibrated on the same `windows`.

    All variants finish a block before any begins the next. Those whose models have the same weights share the original
    model's stream, and their results share the leaves that they have in common. If a variant raises an `InputError`,
    the others go on, and the error is raised when its result is read.

    Each variant keeps its blocks in `folder/NAME`, and `on_block` gets its notes under keys that start with `NAME/`.
    `run` explains those two, and `sequential`, `donate` and `progress`.

    >>> base, windows = ft.load("tiny-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
    >>> variants = {name: ft.passes.Variant(base, [ft.passes.sparsify(name)]) for name in ("2:4", "1:4")}
    >>> run_each(variants, windows, progress=False)["1:4"].masks["blocks.1.down.weight"].float().mean()
    tensor(0.2500)
    """
    folders = {name: Path(folder, name) for name in variants} if folder else {}
    models = {name: variant.bundle for name, variant in variants.items()}
    failures: dict[str, InputError] = {}
    for count, done in in_step(variants, windows, sequential, folders, donate, progress, failures):
        models |= {name: block.bundle for name, block in done.items()}
        if on_block:
            on_block(count, {f"{name}/{key}": note for name in done for key, note in done[name].notes.items()})
    return Results({**models, **failures})
