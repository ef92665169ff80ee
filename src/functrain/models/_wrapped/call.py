"""A call is one run of a skeleton on some params. Its subclasses skip, watch or stop at parts of that run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from functrain import autodiff, parallel, random
from functrain._runtime.kernels import at_least_fp32
from functrain._runtime.paged import is_paged
from functrain.models._keyed import keyed_randomness
from functrain.models._module import differentiable
from functrain.models._protocol import Tap
from functrain.models._wrapped.made_up import cheap_linear
from functrain.models._wrapped.skeleton import call_with
from functrain.models._wrapped.wiring import Arguments, hidden_states, inside
from functrain.random import Key
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._wrapped.model import ModuleLM


class Stop(BaseException):
    """This ends a run early, with a `result`. It is no `Exception`, so that the module's own code cannot catch it."""

    def __init__(self, result: Any = None) -> None:
        self.result = result


def until_stop(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Stop as stop:
        return stop.result


class Call:
    """This call computes what the module does. `before_head` may change the head's input, or `Stop` there."""

    def __init__(
        self,
        model: "ModuleLM",
        params: Params,
        key: Key | None = None,
        before_head: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        self.model = model
        self.skeleton = model.skeleton
        self.wiring = model.wiring
        self.params = params
        self.key = key if self.skeleton.training else None
        self.before_head = before_head
        self.router_logits: Params | None = None
        """If this is a dict, the run puts each router's output there."""
        self.device = model.placed_like(params).device

    # These run the skeleton.

    def module(self, inputs: Tensor, **settings: Any) -> Any:
        """Return the output of the whole module."""
        root = self.skeleton.root
        tensors = self._tensors(-1, "") | self.skeleton.constants(self.device)
        if self.model.is_stock:
            forward = partial(root, input_ids=inputs, **{"use_cache": False} | settings)
        else:
            forward = partial(root, inputs)
        with self._running(""):
            return until_stop(partial(call_with, root, tensors, forward))

    def block_alone(self, index: int, arguments: Arguments) -> Any:
        """Return the output of one block, outside of a run of the module."""
        block = self.skeleton.root.get_submodule(self.wiring.blocks[index])
        with self.skeleton.running(self):
            return until_stop(partial(block.forward, *arguments.args, **arguments.kwargs))

    # The stand-ins call these.

    def block(self, index: int, forward: Callable[..., Any], arguments: Arguments) -> Any:
        if index in self.model.skipped:
            return self.wiring.forms[index].around(arguments.x)
        path = self.wiring.blocks[index]
        leaves = self.model.block_leaves(self.params, index)
        is_elsewhere = is_paged(leaves) or parallel.is_sharded(leaves)

        def run(arguments: Arguments) -> Any:
            params = self.params
            self.params = params | parallel.whole(leaves) if is_elsewhere else params
            try:
                tensors = self._tensors(index, path) | _within(self.skeleton.constants(self.device), path)
                with self._running(path):
                    block = self.skeleton.root.get_submodule(path)
                    return call_with(block, tensors, partial(forward, *arguments.args, **arguments.kwargs))
            finally:
                self.params = params

        # If autograd saved each gathered block for the backward pass, it would hold the whole model.
        return autodiff.remat(run)(arguments) if self.model.remat or is_elsewhere else run(arguments)

    def part(self, path: str, forward: Callable[[], Any]) -> Any:
        return forward()

    def matrix(self, path: str, x: Tensor) -> Tensor:
        if path in self.wiring.matrices:
            return self.product(self.wiring.matrices[path], x)
        if path == self.wiring.head:
            x = self.before_head(x)
        leaves = {slot: self.leaf(slot) for slot in (f"{path}.weight", f"{path}.bias") if slot in self.wiring.leaves}
        return self.model.plain_linear(leaves, path, self._in_compute_type(x))

    def product(self, name: str, x: Tensor) -> Tensor:
        """Return the output of a matrix of a group."""
        return self.model.linear(self.params, name, self._in_compute_type(x))

    def experts(self, path: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        reader = self.wiring.leaves[f"{self.skeleton.experts[path].reader}.weight"].removesuffix(".weight")
        count = self.model.expert_count(self.params, self.model.routed[reader])
        gates = weights.new_zeros(len(x), count).scatter_add(1, chosen, weights)
        return self.gated_sum(reader, x, at_least_fp32(gates))

    def gated_sum(self, reader: str, x: Tensor, gates: Tensor) -> Tensor:
        return self.model.gated_sum(self.params, self.model.routed[reader], self._in_compute_type(x), gates).to(x.dtype)

    def leaf(self, slot: str) -> Tensor:
        """Return all rows of the leaf in a slot, with its overlays applied."""
        name = self.wiring.leaves[slot]
        matrix, _, kind = name.rpartition(".")
        is_looked_up = slot.rpartition(".")[0] in self.wiring.token_tables
        if is_looked_up and is_paged(self.params[name]) and not self.model.overlays.active(self.params, matrix):
            return self.params[name]  # A lookup then reads only its rows.
        if kind == "weight" and matrix in self.wiring.may_have_overlays:
            return self.model.overlays.computed(self.params, matrix)
        leaf: Tensor = parallel.whole(self.params[name])
        # The module may write into a buffer.
        return leaf.detach().clone() if slot in self.skeleton.buffers else leaf

    def _tensors(self, index: int, path: str) -> Params:
        """Return the tensors that the code of one block reads itself, or with the index -1 those outside the blocks."""
        slots = filter(self.skeleton.takes_tensor, self.wiring.slots_by_block[index])
        return _within({slot: self.leaf(slot) for slot in slots}, path)

    def _in_compute_type(self, x: Tensor) -> Tensor:
        return x.to(self.model.dtype) if self.model.dtype else x

    @contextmanager
    def _running(self, path: str) -> Iterator[None]:
        """Set up the submodule at `path`. A block does that itself, since the backward pass may run it again alone."""
        with ExitStack() as stack:
            stack.enter_context(self.skeleton.running(self))
            stack.enter_context(differentiable())
            if self.model.dtype in (torch.bfloat16, torch.float16) and self.device.type != "meta":
                stack.enter_context(torch.autocast(self.device.type, self.model.dtype, cache_enabled=False))
            for part_path, part in self.skeleton.training.items():
                if part_path == path or inside(part_path, path):
                    part.training = self.key is not None
            if self.model.linear is cheap_linear:  # A trial has few tokens, and the size changes only rounding.
                for scan in self.skeleton.scans:
                    stack.callback(setattr, scan, "chunk_size", scan.chunk_size)
                    scan.chunk_size = min(scan.chunk_size, 8)
            if self.key is not None:
                stack.enter_context(keyed_randomness(random.fold_in(self.key, path)))
            yield


def _within(tensors: Mapping[str, Tensor], parent: str) -> Params:
    return {relative: tensor for path, tensor in tensors.items() if (relative := inside(path, parent))}


class _Awaited(NamedTuple):
    """This stands for something besides the hidden states that a block will return, and that a later one may take."""

    block: int
    place: int


class Context:
    """This has the arguments that the module gives to each block for one batch, such as masks and rotations."""

    def __init__(self) -> None:
        self.recorded: list[Arguments] = []
        self._returned: dict[_Awaited, Any] = {}

    def arguments(self, index: int, x: Tensor) -> Arguments:
        def resolved(value: Any) -> Any:
            return self._returned[value] if isinstance(value, _Awaited) else value

        # The block may write into its input, and calibration runs it on the same one several times.
        args, kwargs = self.recorded[index].with_x(x.clone())
        return Arguments(tuple(map(resolved, args)), {name: resolved(value) for name, value in kwargs.items()})

    def take(self, index: int, output: Any) -> Tensor:
        """Return the hidden states in a block's output, and keep what later blocks await of the rest."""
        later = [value for args, kwargs in self.recorded[index + 1 :] for value in (*args, *kwargs.values())]
        awaited = [value for value in later if isinstance(value, _Awaited)]
        for value in awaited:
            if value.block == index:
                self._returned[value] = output[value.place]
        # The block may run again, so its own arguments stay. Those of earlier blocks go.
        for value in self._returned.keys() - awaited:
            if value.block < index - 1:
                del self._returned[value]
        x: Tensor = hidden_states(output)
        return x


class Entering(Call):
    """This call runs no block. It records their arguments, and stops at the last with the input of the first."""

    def __init__(self, model: "ModuleLM", params: Params) -> None:
        super().__init__(model, params)
        self._context = Context()

    def block(self, index: int, forward: Callable[..., Any], arguments: Arguments) -> Any:
        if index == 0:
            self._entered = arguments.x
        self._context.recorded.append(arguments.with_x(None))
        if index == len(self.wiring.blocks) - 1:
            raise Stop((self._entered, self._context))
        form = self.wiring.forms[index]
        others = [_Awaited(index, place) if is_given else None for place, is_given in enumerate(form.others, 1)]
        return form.around(arguments.x, others)


class Leaving(Call):
    """This call runs what follows the blocks, on `x` as the output of the last. The module's own input is a dummy."""

    def __init__(self, model: "ModuleLM", params: Params, x: Tensor, before_head: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model, params, before_head=before_head)
        self._x = x

    def block(self, index: int, forward: Callable[..., Any], arguments: Arguments) -> Any:
        is_last = index == len(self.wiring.blocks) - 1
        return self.wiring.forms[index].around(self._x if is_last else arguments.x)

    def leaf(self, slot: str) -> Tensor:
        owner = self.skeleton.root.get_submodule(slot.rpartition(".")[0])
        # What the dummy looks up is thrown away, so a table need not be read or gathered.
        if isinstance(owner, nn.Embedding) and self.wiring.head:
            table = self.params[self.wiring.leaves[slot]]
            return torch.zeros((), dtype=table.dtype, device=self.device).expand(table.shape)
        return super().leaf(slot)


class Tapped(Call):
    """This call runs a block that `entered` with these hidden states, and shows `tap` the input of each group."""

    def __init__(self, model: "ModuleLM", params: Params, entered: Tensor, tap: Tap) -> None:
        super().__init__(model, params)
        self.entered = entered
        self.tap = tap
        self.outputs: dict[str, Tensor] = {}
        """These are the outputs of the matrices that have written to the residual stream."""

    def product(self, name: str, x: Tensor) -> Tensor:
        if name == self.wiring.group_by_matrix[name].matrices[0]:
            self.tap(name, x, self.residual(name))
        return self.noted(name, super().product(name, x))

    def gated_sum(self, reader: str, x: Tensor, gates: Tensor) -> Tensor:
        self.tap(reader, x)
        return self.noted(self.model.routed[reader].writer, super().gated_sum(reader, x, gates))

    def noted(self, name: str, output: Tensor) -> Tensor:
        if self._scale(name) is not None:
            self.outputs[name] = output.clone()  # The block may write into its own.
        return output

    def residual(self, name: str) -> Tensor | None:
        """Return the residual stream as it stands, if the matrix `name` adds to it."""
        if self._scale(name) is None:
            return None
        stream = self.entered
        for writer, output in self.outputs.items():
            if scale := self._scale(writer):
                stream = stream.add(output.view(stream.shape), alpha=scale)
        return stream

    def _scale(self, name: str) -> float | None:
        group = self.wiring.group_by_matrix[name]
        return group.residual_scale if group.writes_residual else None
