"""A mixture with a quarter of its experts removed and no training, under our default and the two usual scores.

It calibrates on evenly spaced windows of 512 from one text, and scores the first of a held-out one and of a third.
"""

import argparse
from dataclasses import replace

import torch
from torch import Tensor

import functrain as ft
from side_by_side import verdict

LENGTH = 512
TARGET = 0.65


def usual_scores(base: ft.Bundle, windows: list[ft.losses.Batch]) -> dict[str, dict[str, Tensor]]:
    """How often each expert is chosen, and the mean norm of its gated output over those tokens, as in REAP."""
    model = base.decoder
    stream = ft.passes.Calibration(base.decoder, base.params, windows)
    found: dict[str, dict[str, Tensor]] = {"frequency": {}, "mean norm": {}}
    for index, branch in ((i, b) for i, block in enumerate(model.layout) for b in block.branches if b.router):
        x, gates = map(torch.cat, zip(*stream.routed(base.params, branch.writer), strict=True))
        norms = [
            (gate[gate > 0] * model.linear(own, branch.writer, model.mix(own, branch, x[gate > 0])).norm(dim=1)).mean()
            for own, gate in zip(model.experts(base.params, branch), gates.T, strict=True)
        ]
        found["frequency"][f"experts.{index}"] = (gates > 0).sum(0)
        found["mean norm"][f"experts.{index}"] = torch.stack(norms).nan_to_num()
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs=3, help="WikiText-2's validation and test splits, and Tiny Shakespeare")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--calibration", type=int, default=32, help="windows")
    parser.add_argument("--windows", type=int, default=8, help="of each scored text")
    parser.add_argument("--rows", nargs="+", default=["frequency", "mean norm", "default", "acts"])
    options = parser.parse_args()
    base, (own, test, other) = ft.load(options.model), options.texts
    data = ft.data.prepare(
        own, base.tokenizer, length=LENGTH, batch_size=2, eval_text=test, eval_windows=options.windows
    )
    elsewhere = list(ft.data.windows(other, base.tokenizer, length=LENGTH, limit=options.windows, batch_size=2))
    judges = [ft.evaluate.Reference(base.model, base.params, windows) for windows in (data.held_out, elsewhere)]
    print(f"{'dense':<12}{judges[0].compared(base.model, base.params)['perplexity']:8.2f}", flush=True)
    windows = data.calibration(options.calibration)
    goal = ft.prune.Goal(experts=base.decoder.config.mixture.experts * 3 // 4)
    usual, kls = usual_scores(base, windows) if {"frequency", "mean norm"} & {*options.rows} else {}, {}
    for row in options.rows:
        if row in usual:
            kept = {axis: x.topk(goal.experts).indices.sort().values for axis, x in usual[row].items()}
            small = replace(base, params=ft.axes.take(base.axes, base.params, kept))
        else:
            small = ft.prune.shrink(base, windows, goal, **{} if row == "default" else {"score": row})
        found = [judge.compared(small.model, small.params) for judge in judges]
        kls[row] = [x["kl"] for x in found]
        print(f"{row:<12}{found[0]['perplexity']:8.2f}  KL {kls[row][0]:.3f}, elsewhere {kls[row][1]:.3f}", flush=True)
    if {"default", "frequency", "mean norm"} <= kls.keys():
        ratios = (ours / min(theirs) for ours, *theirs in zip(*map(kls.get, ("default", *usual)), strict=True))
        raise SystemExit(not all([verdict("KL", ratio, at_most=TARGET) for ratio in ratios]))  # noqa: C419


if __name__ == "__main__":
    main()
