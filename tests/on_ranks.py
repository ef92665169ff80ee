"""What the ranks run in test_ranks.py. Starting them takes seconds, so one job does many things."""

import json
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch

import functrain as ft
from functrain.probes._named import KNOWN
from functrain_recipes.cli import main
from helpers import FAMILIES, LowRank, batch, bundle_of

SETUPS = [(family, "adamw") for family in FAMILIES] + [("llama", "muon"), ("llama", "own")]
PLAIN = {name: make for name, make in KNOWN.items() if name != "expert_load"}
OTHERS = {
    "lion": ft.optim.lion(0.01),
    "adafactor": ft.optim.adafactor(),
    "soap": ft.optim.soap(0.01, eps=1e-3, every=2),
    "schedule-free": ft.optim.schedule_free_adamw(0.01, eps=1e-4),
    "average": ft.optim.average(ft.optim.sgdm(0.1), 0.5),
}
SETUPS += [("qwen2", name) for name in OTHERS]


def normalized(lr):
    """A user's optimizer, written with no thought of shards."""

    def update(grads, state, params, *, step, key):
        state = ft.tree.map(lambda size, g: 0.5 * size + g.square().sum().sqrt(), state, grads)
        return ft.tree.map(lambda g, size: -lr * g / (size + 1e-6), grads, state), state

    return ft.Transform(lambda params: ft.tree.map(lambda x: x.new_zeros(()), params), update)


def trained(family, optimizer, *, shard=False, donate=True):
    """Four fp64 steps with dropout and a cut. The last rows have few targets, and at step 2 one of them is NaN."""
    base = bundle_of(family, torch.float64, dropout=0.1).to("cpu", shard=shard)
    muon = ft.optim.partition(ft.optim.block_matrices, ft.optim.muon(0.02), ft.optim.sgdm(0.1))
    adamw = ft.optim.random_scale(ft.optim.adamw(0.01, eps=1e-4, weight_decay=0.1))
    probes = {"ema": ft.probes.grad_ema(), "peak": ft.probes.probe(lambda v: {"peak": v.grads["embed.weight"].max()})}
    if (family, optimizer) == ("llama", "adamw"):
        probes |= {name: make(3) if "sharp" in name or name == "spectrum" else make() for name, make in PLAIN.items()}
    probes |= {"load": ft.probes.expert_load(base.model)} if base.model.routers else {}
    step = ft.make_step(
        ft.losses.next_token(base.model, balance=0.1),
        {"adamw": adamw, "muon": muon, "own": normalized(0.1), **OTHERS}[optimizer],
        clip=1.0, axes=base.axes, probes=probes, micro_batch_size=2,
    )  # fmt: skip
    edit = ft.prune.gradual(base.axes, [ft.prune.plan(base.axes, base.params, "mlp", 0.3, steps=6)], slice_at=0.25)
    state, history = step.init(base.params), []
    for number in range(4):
        rows = batch(number, rows=6)
        rows["weights"][3:, 2 * (number < 3) :] = 0
        rows["weights"][5, 0] *= torch.nan if number == 1 else 1
        state, metrics = step(state, rows, donate=donate, due=["peak", *probes] if number == 2 else ["peak"])
        state = edit(state)
        history.append(metrics)
    held = sum(leaf.nbytes for leaf in ft.tree.leaves(ft.parallel.local(state)))
    return ft.tree.named((ft.parallel.whole(state), history)), held


def steps(folder):
    found = {
        (*setup, shard, donate): trained(*setup, shard=shard, donate=donate)
        for setup in SETUPS
        for shard in (False, True)
        for donate in ((True, False) if setup[0] == "llama" else (True,))
    }
    torch.save(found, Path(folder, f"steps-{ft.parallel.rank()}.pt"))


def overlaid(shard=False):
    """A user's pass and overlay, written with no thought of ranks, and then a step."""

    def damped(site):
        return site.with_weight(site.weight / (1 + site.statistics.gram.diagonal().mean().log() / 50))

    base, windows = bundle_of("qwen2", torch.float64).to("cpu", shard=shard), [batch(seed) for seed in range(3)]
    method = [damped, ft.passes.narrow({"mlp": 30}), ft.passes.refit(), ft.passes.sparsify(0.5)]
    base = ft.overlays.add(ft.passes.run(base, windows, method), LowRank(), ["*.up", "embed"])
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.sgd(0.1), axes=base.axes, frozen=base.frozen)
    state = step(step.init(base.params, masks=base.masks), batch(), donate=True)[0]
    return ft.parallel.whole((state.params, ft.overlays.fold(base.at(state)).params))


def overlays(folder):
    torch.save([overlaid(shard) for shard in (False, True)], Path(folder, f"overlays-{ft.parallel.rank()}.pt"))


def apart(folder):
    """A checkpoint on disks that the ranks do not share."""
    base, own = bundle_of("llama").to("cpu", shard=True), Path(folder, f"disk-{ft.parallel.rank()}")
    own.mkdir()
    state = ft.make_step(ft.losses.next_token(base.model), ft.optim.sgdm(0.1)).init(base.params)
    try:
        ft.io.save_checkpoint(own / "saved", state)
    except ft.InputError as error:
        (own / "error").write_text(str(error))


def commands(folder):
    """Each command of commands.json. What it prints and its status go to a file for each rank."""
    for name, words in json.loads(Path(folder, "commands.json").read_text()).items():
        words = [word.replace("RANK", str(ft.parallel.rank())) for word in words]
        log = Path(folder, f"{name}-{ft.parallel.rank()}.log")
        with log.open("w") as stream, redirect_stdout(stream), redirect_stderr(stream):
            try:
                main(words)
            except SystemExit as stop:
                print("status", stop.code)


@ft.probes.probe
def sigterm(view):
    if ft.parallel.rank() == 1 and view.step == 3:
        os.kill(os.getpid(), signal.SIGTERM)
    return {}


@ft.probes.probe
def crash(view):
    if ft.parallel.rank() == 1 and view.step == 2:
        raise ZeroDivisionError("a fault of rank one's own")
    return {}


if __name__ == "__main__":
    for job in sys.argv[2:]:
        with ft.parallel.joined():
            globals()[job](sys.argv[1])
