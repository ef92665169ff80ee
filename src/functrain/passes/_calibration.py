"""The hidden states of some windows, moved through the model a branch at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._cross_entropy import at_least_fp32
from functrain.losses._objectives import before_padding, layout, packed
from functrain.models import Branch, Context, Decoder, linear
from functrain.models._decoder.experts import tokens_of
from functrain.passes._statistics import Statistics
from functrain.quant._folding import rounded_in
from functrain.tree import Params

MOST_KEPT = 1 << 31  # bytes
_SHARE_OF_GPU = 0.25  # of its free memory, for one stream: the source's and the solver need room too


class Calibration:
    """The windows' hidden states at one depth, and nothing else, so memory does not grow with the model's depth.

    Ask for matrices in the order of the model. Each call first moves the states on to that matrix's branch, through
    the `params` that it is given, so a caller can change each branch once it has seen that branch's inputs.
    Under `parallel.joined`, each rank holds its share of the windows, and statistics are those of all. States that
    would crowd a GPU wait on the host.

    >>> base = ft.load("tiny-llama")
    >>> windows = Calibration(base.model, base.params, [ft.losses.token_batch(torch.arange(18).view(2, 9))])
    >>> windows.statistics(base.params, "blocks.1.down", gram=True).gram.shape
    torch.Size([48, 48])
    """

    @torch.no_grad()
    def __init__(self, model: Decoder, params: Params, batches: Iterable[Batch]) -> None:
        if own := model.overrides("attention", "mlp"):
            raise InputError(f"Calibration follows the layout, which does not describe this model's own {own[0]}.")
        self.model, self._depth = model, 0
        self._branches = [(index, branch) for index, block in enumerate(model.layout) for branch in block.branches]
        self._depth_of = {name: at for at, (_, b) in enumerate(self._branches) for name in (*b.readers, b.writer)}
        device = params["embed.weight"].device
        # Attention skips the work between segments only if it can read them on the host.
        share = _own_share(_with_held_out(list(batches)))
        self._batches = [{k: x if k == "segments" else x.to(device) for k, x in packed(b).items()} for b in share]
        self.held_out = [batch["held_out"][before_padding(batch)].to(device) for batch in share]
        tables = {"embed.weight": model.overlays.computed(params, "embed")}  # once, and not for each batch
        tables |= parallel.whole({name: params[name] for name in params if name.startswith("positions.")})
        plain, params = replace(model, linear=linear), params | tables
        size = sum(batch["inputs"].numel() for batch in self._batches) * params["embed.weight"].shape[1] * 4
        home = device if _has_room(device, size) else torch.device("cpu")
        self.hidden = [plain.embed(params, b["inputs"], self._context(params, b)).to(home) for b in self._batches]
        self._waiting: dict[int, Tensor] = {}  # in a parallel block, until the next branch has read its input too
        self.kept: dict[int, Tensor] = {}

    def inputs(self, params: Params, name: str, *, keep: bool = False) -> Iterator[Tensor]:
        """What the matrix `name`, such as `blocks.3.o`, is applied to: a row for each token, a batch at a time.

        Padding, which is all that follows a row's last target, is left out. `keep` promises that of this branch only
        its writer will change, so that up to 2 GB of the writer's inputs can serve again to move on.
        A mixture's writer has a row for each token and chosen expert; `routed` tells the experts apart.
        """
        index, branch = self._branches[self.move_to(params, name)]
        params, held = self.model.gathered(params, index), 0
        params = self._rounded(params, branch) if name == branch.writer else params
        for place, (x, batch) in enumerate(self._states()):
            if branch.router:
                yield self._of_all_experts(params, branch, name, x, batch)
                continue
            x = self._input(params, branch, name, x, batch)
            if keep and name == branch.writer and (held := held + x.nbytes) <= MOST_KEPT:
                self.kept[place] = x
            yield _real_rows(x, batch)

    @torch.no_grad()
    def routed(self, params: Params, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """For the mixture with the matrix `name`, a batch at a time: its input, and each expert's gate for each row."""
        index, branch = self._branches[self.move_to(params, name)]
        params = self.model.gathered(params, index)
        for x, batch in self._states():
            rows = _real_rows(self.model.normed(params, branch.norm, x), batch)
            yield rows, self.model.gates(params, branch, rows)

    @torch.no_grad()
    def of_block(self, params: Params, index: int, *, gram: bool, ranges: bool = False) -> dict[str, Statistics]:
        """For all matrices of a block, from one pass through it. Those that share an input share their statistics."""
        branches = self.model.layout[index].branches
        self.move_to(params, branches[0].writer)
        params, groups = self.model.gathered(params, index), [g for b in branches for g in (b.readers, (b.writer,))]
        found = {names: Statistics(names[-1], gram=gram, ranges=ranges) for names in groups}
        for entered, batch in self._states():
            x = entered
            for branch in branches:
                for names in (branch.readers, (branch.writer,)):
                    if branch.router:  # which ends its block
                        found[names].add(self._of_all_experts(params, branch, names[0], x, batch))
                        continue
                    seen = self._input(params, branch, names[0], entered if branch.parallel else x, batch)
                    found[names].add(_real_rows(seen, batch))
                x = x if branch is branches[-1] else x + self.model.write(params, branch, seen)
        for statistics in found.values():
            statistics.sum_over_ranks()
        return {name: statistics for names, statistics in found.items() for name in names}

    @torch.no_grad()
    def of_head(self, params: Params, *, gram: bool, ranges: bool = False) -> Statistics:
        """Of the head's inputs, which moves the states through all of the model."""
        found = Statistics("head", gram=gram, ranges=ranges)
        for x in self.residual(params, self._branches[-1][1].writer, after=True):
            found.add(self.model.normed(params, "final_norm", x).to(x.dtype))
        found.sum_over_ranks()
        return found

    def residual(self, params: Params, name: str, *, after: bool = False) -> Iterator[Tensor]:
        """The stream before the branch of the matrix `name` has added to it, or `after`, in the rows of `inputs`."""
        self.move_to(params, name, after)
        for place, (x, batch) in enumerate(self._states()):
            yield _real_rows(x + self._waiting[place].to(x.device) if self._waiting else x, batch)

    def statistics(self, params: Params, name: str, *, gram: bool) -> Statistics:
        """Of the inputs of the matrix `name`."""
        found = Statistics(name, gram=gram)
        for x in self.inputs(params, name):
            found.add(x)
        found.sum_over_ranks()
        return found

    @torch.no_grad()
    def move_to(self, params: Params, name: str, after: bool = False) -> int:
        """Move the states on to the branch of the matrix `name`, or to the one `after`. Returns how many are behind."""
        if name not in self._depth_of:
            raise InputError(f"The model has no matrix {name}.")
        if (goal := self._depth_of[name] + after) < self._depth:
            raise InputError(f"Calibration only moves forward, and has passed {name}.")
        for depth, (index, branch) in enumerate(self._branches[self._depth : goal], self._depth):
            own = self._rounded(self.model.gathered(params, index), branch)
            waits = any(b.parallel for _, b in self._branches[depth + 1 :][:1])
            for place, (x, batch) in enumerate(self._states()):
                if (kept := self.kept.pop(place, None)) is None:
                    added = self.model.added(own, branch, x, self._context_of(own, branch, batch))
                else:
                    added = self.model.write(own, branch, kept)
                home = self.hidden[place].device
                if waits:
                    self._waiting[place] = added.to(home)
                else:
                    x = x.add_(self._waiting.pop(place).to(x.device)) if branch.parallel else x
                    self.hidden[place] = x.add_(added).to(home)
        self._depth = goal
        return goal

    def _rounded(self, params: Params, branch: Branch) -> Params:
        """Once, and not for each batch."""
        return rounded_in(self.model, params, branch) if len(self._batches) > 1 else params

    def _states(self) -> Iterator[tuple[Tensor, Batch]]:
        """Each batch's, on the model's device."""
        return ((x.to(batch["inputs"].device), batch) for x, batch in zip(self.hidden, self._batches, strict=True))

    @torch.no_grad()
    def _input(self, params: Params, branch: Branch, name: str, x: Tensor, batch: Batch) -> Tensor:
        if name != branch.writer:
            return self.model.normed(params, branch.norm, x)
        return self.model.channels(params, branch, x, self._context_of(params, branch, batch))

    @torch.no_grad()
    def _of_all_experts(self, params: Params, branch: Branch, name: str, x: Tensor, batch: Batch) -> Tensor:
        rows = _real_rows(self.model.normed(params, branch.norm, x), batch)
        if name != branch.writer:
            return rows
        each = zip(self.model.experts(params, branch), tokens_of(self.model.gates(params, branch, rows)), strict=True)
        return torch.cat([self.model.mix(own, branch, rows[places]) for own, places in each])

    def _context_of(self, params: Params, branch: Branch, batch: Batch) -> Context | None:
        return self._context(params, batch) if branch.kind == "attention" else None

    def _context(self, params: Params, batch: Batch) -> Context:
        return self.model.context(params, batch["inputs"], **layout(batch))  # type: ignore[arg-type]


def _has_room(device: torch.device, size: int) -> bool:
    return device.type != "cuda" or size <= _SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0]


def _with_held_out(batches: list[Batch]) -> list[Batch]:
    """With flags on every fourth window, from the last, however they are batched. A single window is not flagged."""
    rows = [len(batch["inputs"]) for batch in batches]
    flags = (torch.arange(sum(rows)).flip(0) % 4 == 0) & (sum(rows) > 1)
    own = (
        x.to(b["inputs"].device)[:, None].expand_as(b["inputs"])
        for b, x in zip(batches, flags.split(rows), strict=True)
    )
    return [batch | {"held_out": flags} for batch, flags in zip(batches, own, strict=True)]


def _own_share(batches: Iterable[Batch]) -> list[Batch]:
    useful, ranks = [batch for batch in batches if batch["weights"].any()], parallel.size()
    if len(useful) < ranks:
        rows = ({k: leaf[r : r + 1] for k, leaf in b.items()} for b in useful for r in range(len(b["inputs"])))
        useful = [row for row in rows if row["weights"].any()]
    if len(useful) < ranks:
        raise InputError(f"Calibration needs at least one window with a target{' for each rank' * (ranks > 1)}.")
    return useful[parallel.rank() :: ranks]


def _real_rows(x: Tensor, batch: Batch) -> Tensor:
    real = before_padding(batch)
    return at_least_fp32(x.flatten(0, 1) if real.all() else x[real])
