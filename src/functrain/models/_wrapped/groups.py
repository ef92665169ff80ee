"""A trace shows which matrices of a block share an input, and which of them write to the residual stream.

What a trace can only suggest, such as that a norm can absorb scales, is tried out on the block.
"""

from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import optree
import torch
from torch import Tensor

from functrain.models._protocol import Group
from functrain.models._wrapped.call import Call
from functrain.models._wrapped.made_up import are_close
from functrain.models._wrapped.trace import Trace, Visit
from functrain.models._wrapped.wiring import Part, Wiring, hidden_states, inside
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._wrapped.model import ModuleLM

_ROUTERS = ("router", "gate", "wg", "classifier")


class TracedBlock:
    """This is one block in a trace. `model` has the outline of its wiring, and `params` are made up."""

    def __init__(self, model: "ModuleLM", params: Params, trace: Trace, index: int) -> None:
        self.model = model
        self.params = params
        self.index = index
        self.path = model.wiring.blocks[index]
        self.visit = trace.visits[self.path][0]
        self._trace = trace
        by_path = {path: trace.once(path) for path in trace.visits if inside(path, self.path)}
        in_order = sorted((visit.start, path) for path, visit in by_path.items() if visit)
        self.visits: dict[str, Visit] = {path: trace.visits[path][0] for _, path in in_order}
        """These submodules have run once, and in this order."""
        self.leaves = model.block_leaves(params, index)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Blocks of one kind run the same submodules on the same shapes, so a trial on one holds for all."""
        root = self.model.skeleton.root
        submodules = [(self.name(path), type(root.get_submodule(path))) for path in self.visits]
        prefix = self.model.prefix(self.index)
        shapes = [(name.removeprefix(prefix), leaf.shape) for name, leaf in self.leaves.items()]
        return (*[(name.removeprefix(prefix), type) for name, type in submodules], *shapes)

    def name(self, path: str) -> str:
        return f"{self.model.prefix(self.index)}{inside(path, self.path)}"

    def matrices(self) -> list[str]:
        """Return the paths of the matrices and experts that belong in groups, in the order in which they run."""
        skeleton = self.model.skeleton
        uses = Counter(self.model.wiring.leaves.values())
        paths = []
        for path, visit in self.visits.items():
            is_unshared = path in skeleton.matrices and uses[f"{self.name(path)}.weight"] == 1
            is_matrix = is_unshared and self._has_row_for_each_token(visit.x) and not self._steers(path)
            if is_matrix or path in skeleton.experts:
                paths.append(path)
        return paths

    def _has_row_for_each_token(self, x: Any) -> bool:
        inputs = self._trace.inputs
        if inputs.is_floating_point():
            return bool(x.ndim > 1 and len(x) % len(inputs) == 0)
        return tuple(x.shape[:-1]) in (tuple(inputs.shape), (inputs.numel(),))

    def _steers(self, path: str) -> bool:
        """Tell whether this is a router, or a small matrix of gates. An error in one spoils far more than it saves."""
        if not self.model.is_stock:
            return False
        outputs, inputs = self.params[f"{self.name(path)}.weight"].shape
        words = path.split(".")
        beside_experts = [f"{'.'.join(words[:place])}.experts" for place, word in enumerate(words) if word in _ROUTERS]
        is_router = "router" in words or any(experts in self._trace.visits for experts in beside_experts)
        width = inputs if self.visit.x is None else self.visit.x.shape[-1]
        is_narrow = outputs <= 64 and 8 * outputs <= min(inputs, width)
        is_single_head = words[-1].startswith(("k", "v"))  # Keys and values can be as narrow as gates.
        return is_router or (is_narrow and not is_single_head)

    def groups(self) -> list[Group]:
        experts = self.model.skeleton.experts
        by_input: list[list[str]] = []
        for path in self.matrices():
            alike = (paths for paths in by_input if paths[0] not in experts and self._share_input(paths[0], path))
            paths = None if path in experts else next(alike, None)
            if paths:
                paths.append(path)
            else:
                by_input.append([path])

        scales = self._residual_scales([paths[0] for paths in by_input if len(paths) == 1])
        groups = []
        for paths in by_input:
            first = paths[0]
            if first in experts:
                groups.append(Group((self.name(experts[first].reader),)))
                groups.append(Group((self.name(experts[first].writer),), None, True, scales.get(first)))
            elif first in scales:
                groups.append(Group((self.name(first),), None, True, scales[first]))
            else:
                groups.append(Group(tuple(map(self.name, paths))))
        return groups

    def _share_input(self, one: str, other: str) -> bool:
        return are_close(self.visits[one].x, self.visits[other].x, 0)

    def _residual_scales(self, candidates: list[str]) -> dict[str, float]:
        """Return the number by which each of these matrices' outputs is multiplied, if it is added to the stream.

        That is so if some later tensor equals the block's input plus a sum of such outputs.
        """
        entered = self.visit.x
        if entered is None or self.visit.y is None or not entered.is_floating_point():
            return {}
        outputs: Mapping[str, Any] = {path: self.visits[path].y for path in candidates}
        outputs = {path: y for path, y in outputs.items() if y.numel() == entered.numel()}
        later = [(visit.start, visit.x) for visit in self.visits.values()] + [(self.visit.end, self.visit.y)]
        scales: dict[str, float] = {}
        for moment, stream in later:
            terms = [path for path in outputs if self.visits[path].end < moment]
            if stream is None or stream.numel() != entered.numel() or not set(terms) - scales.keys():
                continue
            added = (stream.flatten() - entered.flatten()).double()
            columns = torch.stack([outputs[path].flatten() for path in terms], 1).double()
            if not (added.isfinite().all() and columns.isfinite().all()):
                return {}
            factors = torch.linalg.lstsq(columns, added[:, None], driver="gelsd").solution[:, 0]
            if are_close(columns @ factors, added):
                fitted = zip(terms, factors.tolist(), strict=True)
                scales |= {path: float(f"{factor:.4g}") for path, factor in fitted if abs(factor) > 1e-3}
        # A factor that is a leaf has a made-up value here.
        has_learnt_factor = any(leaf.numel() == 1 for leaf in self.leaves.values())
        return {} if has_learnt_factor and set(scales.values()) != {1.0} else scales

    def routers(self) -> dict[str, int]:
        """Return the path of each router, with the number of experts that it chooses for a token.

        A router is the last submodule before fused experts that gives a number for each pair of a token and an expert.
        """
        routers = {}
        for path, experts in self.model.skeleton.experts.items():
            if path in self.visits:
                visit = self.visits[path]
                args, kwargs = visit.arguments
                chosen = args[1] if len(args) > 1 else kwargs["top_k_index"]
                shape = (len(chosen), self.model.skeleton.slots[f"{experts.writer}.weight"].shape[0])
                earlier = [(other.end, name, other.y) for name, other in self.visits.items() if other.end < visit.start]
                fitting = [(end, name) for end, name, y in earlier if y is not None and y.flatten(0, -2).shape == shape]
                if fitting:
                    routers[max(fitting)[1]] = chosen.shape[1]
        return routers

    def replays(self, call: Call) -> bool:
        """Tell whether the block gives the trace's output when `call` runs it."""
        try:
            output = hidden_states(call.block_alone(self.index, self.visit.arguments.with_x(self.visit.x.clone())))  # type: ignore[union-attr]
            return are_close(output, self.visit.y, 1e-5)
        except Exception:
            return False

    def producer(self, group: Group) -> str | None:
        """Return the norm or matrix whose outputs can be scaled, if the group's inputs are scaled back."""
        matrices = self.model.wiring.matrices
        first = next((path for path in self.visits if matrices.get(path) == group.matrices[0]), None)
        if first is None:  # The group has experts.
            return None
        inputs: Any = self.visits[first].x
        args, kwargs = self.visit.arguments
        # A matrix's output may reach later blocks, as keys and values do in Gemma 4.
        hands_on = any(isinstance(value, MutableMapping) for value in (*args, *kwargs.values()))
        for path, visit in reversed(self.visits.items()):
            weight = self.params.get(f"{self.name(path)}.weight")
            if weight is None or visit.end > self.visits[first].start or weight.shape[:1] != inputs.shape[-1:]:
                continue
            is_norm = weight.ndim == 1 and are_close(visit.y, inputs, 0)
            is_candidate = is_norm or (path in matrices and not hands_on)
            if is_candidate and self.replays(_Rescaled(self.model, self.params, self.name(path), group)):
                return self.name(path)
        return None

    def parts(self) -> dict[str, Part]:
        """Return the submodules that calibration can skip once it has their output, which is their last matrix's."""
        matrices = self.model.wiring.matrices
        parts: dict[str, Part] = {}
        for path, visit in self.visits.items():
            within = [other for other in self.visits if inside(other, path) and other in matrices]
            is_nested = any(inside(path, outer) for outer in parts)
            if len(within) < 2 or is_nested or self.model.wiring.group_by_matrix[matrices[within[-1]]].matrices[1:]:
                continue
            output: Any = self.visits[within[-1]].y
            if visit.y is not None and visit.y.shape == output.shape and torch.equal(visit.y, output):
                parts[path] = Part(matrices[within[-1]], visit.form)
        return parts


class _Rescaled(Call):
    """This call scales the outputs of the `producer`, and scales the inputs of the `group` back."""

    def __init__(self, model: "ModuleLM", params: Params, producer: str, group: Group) -> None:
        weight = params[f"{producer}.weight"]
        # Powers of two change no digit. These are large enough to run into any clamp.
        self._scales = 2.0 ** (torch.arange(len(weight)) * 7 % 15 - 7)
        if weight.ndim == 1:
            names = {f"{producer}.weight", f"{producer}.bias"} & params.keys()
            params = params | {name: params[name] * self._scales for name in names}
        super().__init__(model, params)
        self._producer = producer
        self._group = group

    def product(self, name: str, x: Tensor) -> Tensor:
        y = super().product(name, x / self._scales if name in self._group.matrices else x)
        return y * self._scales if name == self._producer else y


class _Skipping(Call):
    """This call takes the outputs of the parts from the trace."""

    def __init__(self, block: TracedBlock, parts: Mapping[str, Part]) -> None:
        super().__init__(block.model, block.params)
        self._outputs = {path: part.form.around(block.visits[path].y.clone()) for path, part in parts.items()}  # type: ignore[union-attr]

    def part(self, path: str, forward: Callable[[], Any]) -> Any:
        return self._outputs[path]


@torch.no_grad()
def with_groups(model: "ModuleLM", params: Params, trace: Trace) -> Wiring:
    """Return the model's wiring with its groups and parts, and make the skeleton hand those parts to its calls."""
    skeleton = model.skeleton
    blocks = [TracedBlock(model, params, trace, index) for index in range(len(model.wiring.blocks))]
    matrices: dict[str, str] = {}
    for block in blocks:
        for path in block.matrices():
            paths = skeleton.experts[path][:2] if path in skeleton.experts else (path,)
            matrices |= {each: block.name(each) for each in paths}
    model = replace(model, wiring=replace(model.wiring, matrices=matrices, groups=[block.groups() for block in blocks]))

    parts: dict[str, Part] = {}
    groups = []
    trials: dict[Any, tuple[list[str | None], bool]] = {}
    for block, block_groups in zip(blocks, model.wiring.groups, strict=True):
        block.model = model
        prefix = model.prefix(block.index)
        block_parts = block.parts()
        for path in block_parts:
            skeleton.intercept(path, partial(_hand_over_part, path))
        if block.kind not in trials:
            producers = [block.producer(group) for group in block_groups]
            can_skip = not any(block.visit.form.others) or not _is_awaited(trace, model.wiring, block)
            can_skip = can_skip and block.replays(_Skipping(block, block_parts))
            trials[block.kind] = [name and name.removeprefix(prefix) for name in producers], can_skip
        producers, can_skip = trials[block.kind]
        with_producers = zip(block_groups, producers, strict=True)
        groups.append([group._replace(folds_into=name and prefix + name) for group, name in with_producers])
        if can_skip:
            parts |= block_parts

    routers = {}
    chosen = 0
    for block in blocks:
        for path, count in block.routers().items():
            skeleton.intercept(path, partial(_hand_over_router, path))
            routers[path] = block.name(path)
            chosen = count
    return replace(model.wiring, groups=groups, parts=parts, routers=routers, experts_chosen=chosen)


def _is_awaited(trace: Trace, wiring: Wiring, block: TracedBlock) -> bool:
    """Tell whether the next block takes a tensor that this one did not. A skipped part might have returned that."""
    if block.index + 1 == len(wiring.blocks):
        return False
    taken = {id(leaf) for leaf in optree.tree_leaves(tuple(block.visit.arguments))}
    following = trace.visits[wiring.blocks[block.index + 1]][0].arguments.with_x(None)
    return any(isinstance(leaf, Tensor) and id(leaf) not in taken for leaf in optree.tree_leaves(tuple(following)))


def _hand_over_part(path: str, call: Call, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call.part(path, partial(forward, *args, **kwargs))


def _hand_over_router(path: str, call: Call, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if call.router_logits is not None:
        call.router_logits[call.wiring.routers[path]] = hidden_states(output)
    return output
