"""Seeded SIGKILLs of real processes, each followed by the same command, beside an unbroken run.

Run it for a long trial: python tests/kills.py FOLDER 200 [SEED [COMMAND...]]
"""

import json
import os
import random
import shlex
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

import functrain as ft
from functrain_recipes.cli import main
from helpers import assert_same_bits, rows_of, untimed

TEXT = "--data text.txt --length 16 --batch-size 4 --eval-windows 2"
COMMANDS = {
    "prune-train": f"prune-train --model tiny-llama {TEXT} --steps 12 --save-every 2 --random-scaling",
    "diagnose": f"diagnose --model tiny-gpt2 {TEXT} --steps 8 --save-every 3 --keep 1 --dropout 0.1",
    "connectome": f"connectome --model tiny-connectome {TEXT} --steps 4 --num-generations 2",
    "pretrain": f"pretrain --model tiny-connectome {TEXT} --steps 6 --eval-every 2",
    "shrink": f"shrink --model tiny-llama {TEXT} -s 50 -k 3 --calib-size 2 --prune-tokens 400 --steps 3",
    "compress": f"compress --model tiny-llama {TEXT} --calib-size 8 --pattern 2:4 --quant-cfg INT8_SMOOTHQUANT_CFG",
    "finetune": "finetune --model long.json --data records.json --steps 4 --batch-size 2 --pattern 2:4 --calib-size 4",
    "quantize": f"quantize --model wide.json {TEXT} --calib-size 8 --format q4_0",
    "lora": "finetune --model long --data records.json --mix text.txt --steps 6 --save-every 2 --lora-rank 2",
    "export": "export prune-train-whole",
    "tokenize": "tokenize --data text.txt --shard-tokens 2000",
}
_FILE_EVENTS = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "open"}


def attempt(words, after_seconds=None, at_event=None):
    """Run the command in a fork. Gives its seconds and how often it touched files, or None if it was killed.

    A kill comes after a time, or just before such a touch, since the gaps between those are too short to hit by chance.
    """
    start, (reader, writer) = time.monotonic(), os.pipe()
    if not (child := os.fork()):
        status, events = 1, 0

        def hook(event, arguments):
            nonlocal events
            if event in _FILE_EVENTS and (event != "open" or words[-1] in str(arguments[0])):
                events += 1
                if events == at_event:
                    os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.stdout = sys.stderr = Path("log").open("w", buffering=1)  # noqa: SIM115
            sys.addaudithook(hook)
            main(words)
            os.write(writer, str(events).encode())
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    os.close(writer)
    if after_seconds is not None:
        time.sleep(after_seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), Path("log").read_text()
    with os.fdopen(reader) as pipe:
        return None if status else (time.monotonic() - start, int(pipe.read()))


def assert_same_result(found, expected):
    def files(folder):
        timed = ("metrics.jsonl", "summary.json", "report.html", "config.json", "training_args.json", ".lock")
        kept = (file for file in folder.rglob("*") if file.is_file() and "checkpoints" not in file.parts)
        return {
            file.relative_to(folder): file.read_bytes()
            for file in kept
            if file.parent != folder or file.name not in timed
        }

    assert files(found) == files(expected), found
    if (expected / "metrics.jsonl").exists():
        assert untimed(rows_of(found)) == untimed(rows_of(expected)), found
        assert (found / "checkpoints").exists() == (expected / "checkpoints").exists(), found
        if (expected / "checkpoints").exists():
            assert_same_bits(ft.load_checkpoint(found).state, ft.load_checkpoint(expected).state)
        summary, other = (ft.tree.named(json.loads((x / "summary.json").read_text())) for x in (found, expected))
        assert untimed([summary]) == untimed([other]), found


def trial(kills, seed, names):
    """At least `kills` kills that hit, over these commands in turn, up to three in a run."""
    Path("text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(400)))
    Path("records.json").write_text(
        json.dumps([{"instruction": f"Double {n}", "output": str(2 * n)} for n in range(9)])
    )
    Path("long.json").write_text(json.dumps(ft.models.SIZES["tiny-llama"] | {"max_position_embeddings": 256}))
    Path("wide.json").write_text(json.dumps(ft.models.SIZES["tiny-llama"] | {"intermediate_size": 128}))
    ft.save("long", ft.load("long.json"))
    # Whatever the commands import goes into this process first, so that the forks spend their time on the run.
    main([*shlex.split(COMMANDS["finetune"]), "--out", "warm"])
    rng, hits, unbroken, runs = random.Random(seed), Counter(), {}, 0
    while hits.total() < kills:
        name, runs = names[runs % len(names)], runs + 1
        words = [*shlex.split(COMMANDS[name]), "--out"]
        seconds, events = unbroken[name] = unbroken.get(name) or attempt([*words, f"{name}-whole"])
        for _ in range(3):
            moment = rng.choice([{"after_seconds": rng.uniform(0, seconds)}, {"at_event": rng.randint(1, events)}])
            if attempt([*words, f"{name}-{runs}"], **moment):
                break
            hits[name] += 1
        else:
            attempt([*words, f"{name}-{runs}"])
        assert_same_result(Path(f"{name}-{runs}"), Path(f"{name}-whole"))
    return hits


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.chdir(sys.argv[1])
    print(json.dumps(trial(int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0, sys.argv[4:] or list(COMMANDS))))
