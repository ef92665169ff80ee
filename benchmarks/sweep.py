"""32 runs of a small MLP, each with its own weights and rate: one `vmap`, beside 32 `torch.optim.AdamW` loops."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import functrain as ft
from side_by_side import race, verdict

RATES = torch.logspace(-4, -2, 32).tolist()
STEPS_A_ROUND = 50


def problem() -> tuple[list[nn.Module], Tensor, Tensor]:
    torch.manual_seed(0)
    nets = [nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)) for _ in RATES]
    x = torch.randn(32, 16)
    return [*nets], x, x.sin().sum(1, keepdim=True)


def loops(fused: bool | None = None) -> Callable[[], float]:
    nets, x, y = problem()
    optimizers = [
        torch.optim.AdamW(n.parameters(), lr, weight_decay=0, fused=fused) for n, lr in zip(nets, RATES, strict=True)
    ]

    def round_of_steps() -> float:
        losses = []
        for net, optimizer in zip(nets, optimizers, strict=True):
            for _ in range(STEPS_A_ROUND):
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(net(x), y)
                loss.backward()
                optimizer.step()
            losses.append(loss.item())
        return sum(losses) / len(losses)

    return round_of_steps


def one_vmap(jit: bool = True, compile: bool = False) -> Callable[[], float]:
    nets, x, y = problem()
    model = ft.from_module(nets[0]).model
    weights = (ft.from_module(net).params for net in nets)

    def squared_error(params: dict[str, Tensor], batch: tuple[Tensor, Tensor], key: Tensor) -> tuple[Tensor, int]:
        return (model.apply(params, batch[0]) - batch[1]).square().sum(), len(batch[0])

    runs = ft.sweep(lambda lr: ft.make_step(squared_error, ft.optim.adamw(lr)), lr=RATES, seeds=range(len(RATES)))
    runs = runs.jit(compile=compile) if jit else runs
    states = runs.init(lambda key: next(weights))

    def round_of_steps() -> float:
        nonlocal states
        for _ in range(STEPS_A_ROUND):
            states, metrics = runs(states, (x, y))
        return metrics["loss"].mean().item()

    return round_of_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="also time the compiled sweep")
    options = parser.parse_args()
    sweeps = {"vmap": partial(one_vmap, jit=False), "vmap, jit": one_vmap}
    sweeps |= {"vmap, jit, compiled": partial(one_vmap, compile=True)} if options.compile else {}
    found = race({"32 loops": loops, "32 loops, fused AdamW": partial(loops, True), **sweeps}, options.rounds)
    for name in sweeps:
        plain, fused = (found[name].times_as_fast_as(found[other]) for other in ("32 loops", "32 loops, fused AdamW"))
        print(f"{name}: {plain:.2f} times as fast as the loops, {fused:.2f} as the fused loops")
    met = [verdict(name, found[name].times_as_fast_as(found["32 loops"]), at_least=3) for name in sweeps]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
