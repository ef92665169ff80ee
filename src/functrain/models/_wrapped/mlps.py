"""Trials on made-up weights find a module's MLPs and experts, and the leaves in which their units lie.

A matrix and those that ran just before it are an MLP if slicing some of their channels out gives the same as zeroing
those channels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from functrain.models._decoder.layout import Branch
from functrain.models._wrapped.call import Call
from functrain.models._wrapped.groups import TracedBlock
from functrain.models._wrapped.made_up import are_close, linear_by_row
from functrain.models._wrapped.trace import traced
from functrain.models._wrapped.trials import once_for_each_module
from functrain.models._wrapped.wiring import hidden_states, inside
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._wrapped.model import ModuleLM

HALVES = "halves"
"""This axis tells the gate's rows from those of the up projection, in a matrix that has both."""

_PLAIN_ROWS = "{mlp}"
_FUSED_ROWS = (f"{HALVES} {{mlp}}", f"{{mlp}} {HALVES}")  # one after the other, or interleaved


class Mlps(NamedTuple):
    """This is what the trials have found in the whole module."""

    branches: dict[str, Branch]
    """This has the branch of each matrix of an MLP. One that ends an MLP and begins the next has the former's."""
    dims: dict[tuple[str, int], str]
    """This has the axes of some dimensions, by their leaf and number."""
    known: dict[str, int]
    obstacles: dict[str, str]
    """This says why a kind of axis cannot be cut."""


class _Mlp(NamedTuple):
    """This is one MLP of a block. Its names lack the block's prefix, so that it serves all blocks of that kind."""

    readers: tuple[str, ...]
    writer: str
    rows: str | None
    """These axes make up a reader's rows. It is None for experts whose neurons cannot be taken apart."""
    by_neuron: tuple[str, ...] = ()
    """These vectors have an entry for each neuron, as the slopes of a PReLU do."""
    by_expert: tuple[tuple[str, int], ...] | None = None
    """These leaves of the router have a dimension of experts. There are none if experts cannot be removed."""


@once_for_each_module
def find_mlps(model: "ModuleLM") -> Mlps:
    """Return the module's MLPs.

    The first of block 3 has the axis `mlp.3`, and the next `mlp.3.1`. Fused experts come first, and have `experts.3`.
    """
    model, params = model.made_up()
    model = replace(model, plain_linear=linear_by_row)  # A router's rows will be reordered.
    trace = traced(model, params, model.example)
    found = Mlps({}, {}, {HALVES: 2}, {})
    by_kind: dict[Any, list[_Mlp]] = {}
    for index in range(len(model.blocks)):
        block = TracedBlock(model, params, trace, index)
        if block.kind not in by_kind:
            by_kind[block.kind] = [*_fused_experts(block), *_dense_mlps(block)]
        for place, mlp in enumerate(by_kind[block.kind]):
            _declare(found, block, mlp, f"{index}.{place}" if place else str(index))
    return found


def _declare(found: Mlps, block: TracedBlock, mlp: _Mlp, number: str) -> None:
    prefix = block.model.prefix(block.index)
    readers = tuple(prefix + name for name in mlp.readers)
    writer = prefix + mlp.writer
    neurons = f"mlp.{number}"
    rows = (mlp.rows or _PLAIN_ROWS).format(mlp=neurons)
    branch = Branch("mlp", "", readers, _unknown_mix, writer, (neurons,), None)

    if mlp.by_expert is not None:
        branch = block.model.routed[writer]._replace(axes=(neurons,))
        experts = f"experts.{number}"
        count = block.model.expert_count(block.params, branch)
        if mlp.rows is None:
            is_fused = len(block.params[f"{readers[0]}.weight"]) > count * block.params[f"{writer}.weight"].shape[1]
            rows = _FUSED_ROWS[0].format(mlp=neurons) if is_fused else rows
            found.obstacles["mlp"] = f"the neurons of {branch.router} depend on each other"
        if not mlp.by_expert:
            found.known[experts] = count
            found.obstacles["experts"] = f"the routing to {branch.router} depends on their places, as with groups"
        rows = f"{experts} {rows}"
        found.dims.update({(f"{writer}.{leaf}", 0): f"{experts} _" for leaf in ("weight", "bias")})
        found.dims.update({(prefix + name, dim): experts for name, dim in mlp.by_expert})

    found.dims[f"{writer}.weight", 1] = neurons
    found.dims.update({(f"{name}.{leaf}", 0): rows for name in readers for leaf in ("weight", "bias")})
    found.dims.update({(prefix + name, 0): neurons for name in mlp.by_neuron})
    found.branches[writer] = branch
    for name in readers:
        found.branches.setdefault(name, branch)


def _unknown_mix(params: Params, outputs: Sequence[Tensor], context: Any) -> Tensor:
    raise NotImplementedError("Only the module's own code computes a dense MLP's channels.")


def _staying(width: int) -> Tensor:
    """Return the neurons that a trial keeps. They follow no pattern, so that heads and other groupings break."""
    order = torch.randperm(width, generator=torch.Generator().manual_seed(0))
    return order[: (2 * width // 3) | 1].sort().values


def _rows_of(neurons: Tensor, width: int, rows: str) -> Tensor:
    """Return a reader's rows that belong to these `neurons`."""
    if rows == _PLAIN_ROWS:
        return neurons
    if rows.startswith(HALVES):
        return torch.cat([neurons, width + neurons])
    return torch.stack([2 * neurons, 2 * neurons + 1], 1).flatten()


def _possible_rows(height: int, width: int) -> Sequence[str]:
    return {width: (_PLAIN_ROWS,), 2 * width: _FUSED_ROWS}.get(height, ())


def _dense_mlps(block: TracedBlock) -> Iterator[_Mlp]:
    paths = [path for path in block.visits if path in block.model.wiring.matrices]
    for place in range(1, len(paths)):
        # A gate and an up projection are tried before a single reader.
        choices = [paths[start:place] for start in (place - 2, place - 1) if start >= 0]
        candidates = (mlp for readers in choices for mlp in _candidates(block, readers, paths[place]))
        if mlp := next((mlp for mlp in candidates if _can_be_sliced(block, mlp)), None):
            yield mlp


def _candidates(block: TracedBlock, readers: Sequence[str], writer: str) -> Iterator[_Mlp]:
    """Yield the ways in which the shapes would let the matrices at these paths be an MLP."""
    prefix = block.model.prefix(block.index)
    channels: Any = block.visits[writer].x
    width = channels.shape[-1]
    outputs: list[Any] = [block.visits[path].y for path in readers]
    is_low_rank_pair = are_close(outputs[-1], channels, 0)
    if width < 2 or is_low_rank_pair or len({output.shape[-1] for output in outputs}) > 1:
        return
    start, end = block.visits[readers[0]].end, block.visits[writer].start
    between = {block.name(path) for path, visit in block.visits.items() if start < visit.start and visit.end < end}
    between -= {block.name(path) for path in readers}
    vectors = [name for name, leaf in block.leaves.items() if leaf.shape == (width,)]
    by_neuron = tuple(name.removeprefix(prefix) for name in vectors if name.rpartition(".")[0] in between)
    *reader_names, writer_name = (block.name(path).removeprefix(prefix) for path in (*readers, writer))
    for rows in _possible_rows(outputs[0].shape[-1], width):
        yield _Mlp(tuple(reader_names), writer_name, rows, by_neuron)


def _can_be_sliced(block: TracedBlock, mlp: _Mlp) -> bool:
    sliced, zeroed = (_WithoutNeurons(block, mlp, slices) for slices in (True, False))
    try:
        outputs = [call.output() for call in (sliced, zeroed)]
    except Exception:
        return False
    # A norm inside the MLP changes its channels, even where one after it would hide that.
    return are_close(sliced.channels, zeroed.channels, 1e-5) and are_close(*outputs, 1e-5)  # type: ignore[call-arg]


class _WithoutNeurons(Call):
    """This call drops some neurons of an MLP. It either `slices` the readers' outputs, or zeroes the writer's input."""

    channels: Tensor
    """This is what the writer got, with zeros for the dropped neurons."""

    def __init__(self, block: TracedBlock, mlp: _Mlp, slices: bool) -> None:
        assert mlp.rows
        prefix = block.model.prefix(block.index)
        self._block = block
        self._writer = prefix + mlp.writer
        self._slices = slices
        self._width = block.params[f"{self._writer}.weight"].shape[1]
        self._kept = _staying(self._width)
        rows = _rows_of(self._kept, self._width, mlp.rows)
        self._rows = {prefix + name: rows for name in mlp.readers if slices}
        vectors = {prefix + name: block.params[prefix + name][self._kept] for name in mlp.by_neuron if slices}
        super().__init__(block.model, block.params | vectors)

    def output(self) -> Any:
        visit: Any = self._block.visit
        return hidden_states(self.block_alone(self._block.index, visit.arguments.with_x(visit.x.clone())))

    def product(self, name: str, x: Tensor) -> Tensor:
        if name == self._writer:
            kept = x if self._slices else x[..., self._kept]
            x = self.channels = x.new_zeros(*x.shape[:-1], self._width).index_copy(-1, self._kept, kept)
        y = super().product(name, x)
        return y[..., self._rows[name]] if name in self._rows else y


def _fused_experts(block: TracedBlock) -> Iterator[_Mlp]:
    model = block.model
    prefix = model.prefix(block.index)
    for path in block.matrices():
        if path not in model.skeleton.experts:
            continue
        branch = model.routed[block.name(model.skeleton.experts[path].writer)]
        count = model.expert_count(block.params, branch)
        by_expert = dict(_leaves_by_expert(block, path, count))
        # If any order of the experts gives the same, then no leaf was missed, and none has a special place.
        orders = [torch.arange(count).roll(1), torch.randperm(count, generator=torch.Generator().manual_seed(1))]
        is_free = all(block.replays(_Reordered(block, path, by_expert, order)) for order in orders)
        yield _Mlp(
            readers=tuple(name.removeprefix(prefix) for name in branch.readers),
            writer=branch.writer.removeprefix(prefix),
            rows=_rows_of_expert(block, branch, count),
            by_expert=tuple((name.removeprefix(prefix), dim) for name, dim in by_expert.items() if is_free),
        )


def _rows_of_expert(block: TracedBlock, branch: Branch, count: int) -> str | None:
    height = len(block.params[f"{branch.readers[0]}.weight"]) // count
    width = block.params[f"{branch.writer}.weight"].shape[1]
    kept = _staying(width)
    outputs = torch.randn(3, height, generator=torch.Generator().manual_seed(0))
    for rows in _possible_rows(height, width):
        try:
            sliced = branch.mix({}, [outputs[:, _rows_of(kept, width, rows)]], None)
        except Exception:
            continue
        if are_close(sliced, branch.mix({}, [outputs], None)[:, kept], 1e-5):
            return rows
    return None


def _leaves_by_expert(block: TracedBlock, path: str, count: int) -> Iterator[tuple[str, int]]:
    """Yield the leaves beside the experts at `path` that may have an entry for each of them, with that dimension."""
    wiring = block.model.wiring
    parent = path.rpartition(".")[0]
    owners = [router for router in wiring.routers if inside(router, parent)] if parent == block.path else [parent]
    for slot in wiring.slots_by_block[block.index]:
        name = wiring.leaves[slot]
        shape = block.params[name].shape
        is_of_matrix = slot.rpartition(".")[0] in wiring.matrices
        if count in shape and not is_of_matrix and any(inside(slot, owner) for owner in owners):
            yield name, shape.index(count)


class _Reordered(Call):
    """In this call the router has its experts in another order, and its choices are translated back."""

    def __init__(self, block: TracedBlock, path: str, by_expert: dict[str, int], order: Tensor) -> None:
        reordered = {name: block.params[name].index_select(dim, order) for name, dim in by_expert.items()}
        super().__init__(block.model, block.params | reordered)
        self._path = path
        self._order = order

    def experts(self, path: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return super().experts(path, x, self._order[chosen] if path == self._path else chosen, weights)
