"""One run of a module on made-up weights shows its blocks, its embedding and head, and the leaves that it uses."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from functrain.models._wrapped.call import Call
from functrain.models._wrapped.made_up import are_close
from functrain.models._wrapped.skeleton import Skeleton
from functrain.models._wrapped.wiring import Arguments, Form, Wiring, hidden_states, inside
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._wrapped.model import ModuleLM

_PAST_ANY_CAP = 100.0


class Visit(NamedTuple):
    """A submodule ran once, from the moment `start` to `end`. `x` and `y` are copies of its first input and output."""

    start: int
    end: int
    arguments: Arguments
    x: Tensor | None
    y: Tensor | None
    form: Form


class Trace(NamedTuple):
    inputs: Tensor
    output: Tensor
    visits: dict[str, list[Visit]]
    used: set[int]
    """These are the ids of the tensors that some operation has read."""

    def once(self, path: str) -> Visit | None:
        """Return the visit of a submodule that ran exactly once, from one tensor to another."""
        visits = self.visits.get(path, ())
        return visits[0] if len(visits) == 1 and visits[0].x is not None and visits[0].y is not None else None


@torch.no_grad()
def traced(model: "ModuleLM", params: Params, inputs: Tensor) -> Trace:
    """Run the module, and record what each of its submodules was given and has returned."""
    visits: dict[str, list[Visit]] = defaultdict(list)
    open_visits: list[tuple[int, Tensor | None]] = []
    clock = count()

    def copied(value: Any) -> Tensor | None:
        return value.clone() if isinstance(value, Tensor) else None

    def before(part: nn.Module, args: Any, kwargs: Any) -> None:
        open_visits.append((next(clock), copied(Arguments(args, kwargs).x)))

    def after(path: str, part: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        start, x = open_visits.pop()
        y = copied(hidden_states(output))
        visits[path].append(Visit(start, next(clock), Arguments(args, kwargs), x, y, Form.of(output)))

    with ExitStack() as hooks, _Reads() as reads:
        for path, part in model.skeleton.root.named_modules():
            hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(partial(after, path), with_kwargs=True))
        output = hidden_states(Call(model, params).module(inputs))
    return Trace(inputs, output, dict(visits), reads.ids)


class _Reads(TorchFunctionMode):
    """This notes each tensor from which another one is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, torch.dtype | torch.device):
            self.ids.update(map(id, optree.tree_leaves((args, kwargs))))
        return result


def outline(model: "ModuleLM", params: Params, trace: Trace) -> Wiring:
    """Return the module's wiring without its groups. `params` are those of the trace, by slot."""
    skeleton = model.skeleton
    blocks = _blocks(skeleton, trace)
    tables: list[str] = []
    head = None
    if blocks != [""]:
        tables = _token_tables(skeleton, trace, blocks)
        head = _head(skeleton, trace, blocks)

    # A tower that never ran gets no leaves. A user's own module keeps all, since no file has them otherwise.
    def is_needed(slot: str) -> bool:
        return not model.is_stock or id(params[slot]) in trace.used or any(inside(slot, block) for block in blocks)

    scale, cap = _scale_and_cap(model, params, trace, head) if head else (None, None)
    return Wiring(
        leaves=_leaf_names(skeleton, filter(is_needed, skeleton.slots), blocks, next(iter(tables), None), head),
        blocks=blocks,
        forms=[trace.visits[path][0].form for path in blocks],
        token_tables=tables,
        head=head,
        logit_scale=scale,
        logit_cap=cap,
        outputs=trace.output.shape[-1] if trace.output.ndim else 1,
        output_rows=tuple(trace.output.shape[:-1]),
        is_causal=trace.output.ndim == 3 and are_close(trace.output[0, :-1], trace.output[-1, :-1], 2e-5),
    )


def _blocks(skeleton: Skeleton, trace: Trace) -> list[str]:
    """Return the paths in the largest list of composite submodules that has run. With none, the module is one block."""

    def size(path: str) -> int:
        return sum(torch.Size(slot.shape).numel() for name, slot in skeleton.slots.items() if inside(name, path))

    lists = {}
    for path, part in skeleton.root.named_modules():
        if isinstance(part, nn.ModuleList | nn.Sequential) and len(part):
            members = [f"{path}.{name}".lstrip(".") for name, _ in part.named_children()]
            have_run = [member for member in members if member in trace.visits]
            if have_run and all(any(child.children()) for child in part.children()):
                lists[path] = have_run
    return lists[max(lists, key=size)] if lists else [""]


def _token_tables(skeleton: Skeleton, trace: Trace, blocks: list[str]) -> list[str]:
    """Return the paths of the tables in which the tokens are looked up before the first block."""
    first_block = trace.visits[blocks[0]][0]
    tables = []
    for path, (visit, *_) in trace.visits.items():
        is_table = isinstance(skeleton.root.get_submodule(path), nn.Embedding) and visit.end < first_block.start
        if is_table and visit.x is not None and visit.x.unique().tolist() == trace.inputs.unique().tolist():
            tables.append(path)
    return tables


def _head(skeleton: Skeleton, trace: Trace, blocks: list[str]) -> str | None:
    """Return the path of the last matrix, if that follows the blocks and has a row of inputs for each row of output."""
    path = max(skeleton.matrices & trace.visits.keys(), key=lambda path: trace.visits[path][-1].end, default="")
    visit = trace.once(path) if path else None
    if visit is None or visit.y is None or visit.start < trace.visits[blocks[-1]][-1].end:
        return None
    return path if visit.y.shape[:-1] == trace.output.shape[:-1] else None


def _scale_and_cap(model: "ModuleLM", params: Params, trace: Trace, head: str) -> tuple[float | None, float | None]:
    """Return the number by which the head's output is multiplied, and its soft cap. None means that more happens."""
    small = trace.visits[head][0].y
    assert small is not None
    is_learnt = any(params[slot].numel() == 1 and slot.count(".") < 2 for slot in params)
    if is_learnt or small.shape != trace.output.shape:
        return None, None

    # A soft cap is nearly linear on small logits, so only a run with large ones can tell.
    bias = params.get(f"{head}.bias", 0)
    large = _PAST_ANY_CAP * (small - bias) + bias
    amplified = Call(replace(model, wiring=replace(model.wiring, head=head)), params, None, lambda x: _PAST_ANY_CAP * x)
    with torch.no_grad():
        logits = hidden_states(amplified.module(trace.inputs))

    settings = vars(model.text_config) if model.text_config else {}
    caps = [value for name, value in settings.items() if "logit" in name and "cap" in name and value]
    for cap in (None, *caps):
        uncapped = trace.output.double() if cap is None else cap * (trace.output.double() / cap).atanh()
        scale = float(f"{(uncapped * small).sum() / small.double().square().sum():.7g}")
        if are_close(scale * large if cap is None else cap * (scale * large / cap).tanh(), logits, 1e-5):
            return scale, cap
    return None, None


def _leaf_names(
    skeleton: Skeleton, slots: Iterable[str], blocks: list[str], embedding: str | None, head: str | None
) -> dict[str, str]:
    """Give the embedding, the blocks and the head the names that every model has. All else keeps its path."""
    renamed = {path: f"blocks.{index}" for index, path in enumerate(blocks) if path}
    renamed |= {path: name for path, name in ((embedding, "embed"), (head, "head")) if path}

    def name_of(slot: str) -> str:
        for path, name in renamed.items():
            if relative := inside(slot, path):
                return f"{name}.{relative}"
        could_be_mistaken = bool(renamed) and slot.partition(".")[0] in ("embed", "blocks", "head")
        return f"module.{slot}" if could_be_mistaken else slot

    # Tied slots share one name, which is the embedding's if it is among them.
    slots = list(slots)
    by_tensor: dict[str, str] = {}
    for slot in sorted(slots, key=lambda slot: name_of(slot) != "embed.weight"):
        by_tensor.setdefault(skeleton.tied_to[skeleton.slots[slot].key], name_of(slot))
    return {slot: by_tensor[skeleton.tied_to[skeleton.slots[slot].key]] for slot in slots}
