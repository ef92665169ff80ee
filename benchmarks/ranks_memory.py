"""`pretrain` of SmolLM2-135M under torchrun: each rank's share of the state, and its peak beside the dry run's."""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile

import functrain as ft
from functrain_recipes import pretrain
from side_by_side import peak_bytes, verdict

RUN = "--model HuggingFaceTB/SmolLM2-135M --steps 3 --length 512 --eval-windows 2 --eval-every 3 --save-every 3"


def on_each_rank(words: list[str]) -> None:
    words = [*RUN.split(), "--data", argparse.__file__, "--batch-size", str(ft.parallel.size()), *words]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        pretrain.main(pretrain.COMMAND.parse([*words, "--dry-run"]))
        state = pretrain.main(pretrain.COMMAND.parse(words)).state
    whole, own = (sum(leaf.nbytes for leaf in ft.tree.leaves(x)) for x in (state, ft.parallel.local(state)))
    shares = ft.parallel.from_each(own / whole)
    peaks = ft.parallel.from_each(peak_bytes() / 1e9)
    if ft.parallel.rank() == 0:
        estimate = float(printed.getvalue().splitlines()[1].split()[-1])
        print(f"Peaks: {', '.join(f'{peak:.2f}' for peak in peaks)} GB. Estimate: {estimate:.2f} GB.")
        met = [verdict("Error of the estimate", abs(estimate / max(peaks) - 1), at_most=0.15)]
        if "--shard" in words:
            met += [verdict("Largest share of the state", max(shares), at_most=1.2 / len(shares))]
        raise SystemExit(not all(met))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pretrain; by default --shard.")
    parser.add_argument("--ranks", type=int, default=4)
    options, words = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as out:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"]
        raise SystemExit(subprocess.call([*torchrun, __file__, "--out", out, *(words or ["--shard"])]))


if __name__ == "__main__":
    if "RANK" in os.environ:
        with ft.parallel.joined():
            on_each_rank(sys.argv[1:])
    else:
        main()
