"""The operations that a step dispatches and the values that it reads from its device, beside transformers.

With no GPU it counts on the meta device, where the library takes the same paths. Views do not count.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import functrain as ft
import functrain.models._decoder.attention
from side_by_side import verdict
from speed_sides import CLIP, LR, SHAPES, Work, adamw, their_loss

aten = torch.ops.aten
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self.reads = Counter[str](), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func.overloadpacket in _FREE) and not _on_host(args):
            self.counts[func.overloadpacket.__name__] += 1
            self.reads += func.overloadpacket is aten._local_scalar_dense
        if func.overloadpacket is aten._fused_adamw_ and args[0][0].is_meta:  # it has no kernel there
            return None
        if func.overloadpacket is aten._local_scalar_dense and args[0].is_meta:  # transformers asks if rows are whole
            return True
        return func(*args, **kwargs or {})


def _on_host(args: Any) -> bool:
    tensors = [x for x in ft.tree.leaves(args) if isinstance(x, torch.Tensor)]
    return bool(tensors) and all(x.is_cpu for x in tensors)


def flash_on_meta() -> None:
    """There torch would write attention and RMSNorm out as their formulas, which it does not on a GPU."""

    def attention(q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
        return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]

    def rms_norm(x: Any, shape: Any, gain: Any, eps: float) -> Any:
        return aten.native_layer_norm(x, shape, gain, None, eps)[0]

    torch.nn.functional.scaled_dot_product_attention = attention
    functrain.models._decoder.attention.scaled_dot_product_attention = attention
    torch.nn.functional.rms_norm = rms_norm


def theirs(work: Work, config: dict[str, Any]) -> Callable[[], object]:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(work.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32).eval()
    params = list(model.parameters())
    pairs = work.pairs(model.config.vocab_size)
    moments = [[torch.zeros_like(x) for x in params] for _ in range(2)]
    counts = [x.new_ones(()) for x in params]

    def step() -> None:
        """What `clip_grad_norm_` and fused AdamW call on a GPU, since they refuse the meta device."""
        their_loss(work, model, *next(pairs)).backward()
        grads = [x.grad for x in params]
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        torch._foreach_mul_(grads, (CLIP / (norm + 1e-6)).clamp(max=1))
        torch._foreach_add_(counts, 1)
        settings = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False, "maximize": False}
        with torch.no_grad():
            torch._fused_adamw_(params, grads, *moments, [], counts, lr=LR, **settings)
        model.zero_grad()

    return step


def ours(work: Work, config: dict[str, Any], diagnose: bool) -> Callable[[], object]:
    base = ft.load(config, weights="meta") if work.device == "meta" else ft.load(config, device=work.device)
    objective = ft.losses.next_token(replace(base.decoder, dtype=work.dtype))
    optimizer, probes = (
        (ft.optim.random_scale(adamw()), {"all": ft.probes.diagnostics()}) if diagnose else (adamw(), {})
    )
    step = ft.make_step(objective, optimizer, clip=CLIP, probes=probes)
    tokens = work.tokens(base.model.vocab)
    states = [step.init(base.params)]
    return lambda: states.append(step(states.pop(), ft.losses.token_batch(next(tokens)), donate=True)[0])


def count(device: str, most_common: int = 0) -> bool:
    if device == "meta":
        flash_on_meta()
    work = Work(device=device)
    config = SHAPES["SmolLM2-135M"]
    totals = []
    sides = {
        "transformers": theirs(work, config),
        "AdamW": ours(work, config, False),
        "diagnose": ours(work, config, True),
    }
    for name, step in sides.items():
        for _ in range(2):
            with Counting() as seen:
                step()
        totals.append(seen.counts.total())
        print(f"{name:<14}{totals[-1]:6,} operations, {seen.reads} reads", *seen.counts.most_common(most_common))
    plain, diagnosed = (total / totals[0] for total in totals[1:])
    return verdict("AdamW", plain, at_most=1) & verdict("diagnose", diagnosed, at_most=1.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "meta")
    parser.add_argument("--most-common", type=int, default=0, help="list so many kinds of operation")
    options = parser.parse_args()
    raise SystemExit(not count(options.device, options.most_common))


if __name__ == "__main__":
    main()
