"""Each release, taken from git: the runs that it stopped resume."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import functrain as ft
from helpers import assert_close, bundle_of, plan_of, read_json, rows_of

TEXT = "--model ../model --data ../text.txt --eval-data ../other.txt --length 24"
RECORDS = "--model ../model --data ../records.json --steps 6"
RUNS = {
    "prune-train": f"prune-train {TEXT} --steps 10 --lr 3e-4",
    "diagnose": f"diagnose {TEXT} --steps 6 --random-scaling",
    "pretrain": f"pretrain {TEXT} --steps 6 --batch-size 2",
    "connectome": f"connectome {TEXT} --steps 2 --batch-size 2 --num-generations 3",
    "shrink": f"shrink {TEXT} -s 50 -k 3 --prune-tokens 400 --steps 2 --calib-size 4 --eval-windows 2",
    "finetune": f"finetune {RECORDS} --pattern 2:4 --quant-cfg INT4_AWQ_CFG",
    "own-split": "prune-train --model ../model --data ../text.txt --length 24 --steps 10",
}
LATER_RUNS = {
    "lora": f"finetune {RECORDS} --lora-rank 2",
    "compress": f"compress {TEXT} --calib-size 4 --quant-cfg W4A8_AWQ_BETA_CFG",
    "quantize": "quantize --model ../model --length 24 --calib-size 4 --format q8_0",
}
RELEASES = {"25aeea1": RUNS, "11c0c43": RUNS | LATER_RUNS}
SAME_METHOD = ("prune-train", "diagnose", "pretrain", "connectome")
pytestmark = pytest.mark.xdist_group("release")


@pytest.fixture(scope="module")
def work(tmp_path_factory, corpus):
    """For each release, a folder with its runs in `unbroken/` and `stopped/`."""
    return {commit: runs_of(commit, tmp_path_factory.mktemp(commit), corpus) for commit in RELEASES}


def runs_of(commit, folder, corpus):
    repository = Path(ft.__file__).parents[2]
    archived = subprocess.run(["git", "archive", commit, "src", "recipes"], cwd=repository, capture_output=True)
    if archived.returncode and not os.environ.get("CI"):
        pytest.skip("this copy has no git history")
    with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
        archive.extractall(folder, filter="data")
    sizes = {"max_position_embeddings": 256, "intermediate_size": 128}
    ft.save(folder / "model", bundle_of(ft.models.SIZES["tiny-llama"] | sizes))
    shutil.copy(corpus, folder / "text.txt")
    (folder / "other.txt").write_text(corpus.read_text().upper())
    (folder / "records.json").write_text(json.dumps([{"instruction": f"Say {n}", "output": f"{n}"} for n in range(24)]))
    runs = RELEASES[commit]
    commands = [f"{runs[name]} --out unbroken/{name}" for name in SAME_METHOD]
    for name, command in runs.items():
        commands.append(f"{command} --out stopped/{name} --stop-at {1 if name in ('compress', 'quantize') else 3}")
    script = f"""
import functrain, functrain.run._fit, functrain_recipes.cli
assert functrain.__file__.startswith({str(folder)!r})
functrain.run._fit.write_report = lambda out: None  # it only takes time
for words in {[shlex.split(command) for command in commands]}:
    functrain_recipes.cli.main(words)
"""
    (folder / "work").mkdir()
    paths = os.pathsep.join(str(folder / name) for name in ("src", "recipes"))
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], cwd=folder / "work", env=environment, check=True)
    return folder / "work"


@pytest.mark.parametrize(("commit", "name"), [(commit, name) for commit, runs in RELEASES.items() for name in runs])
def test_a_run_that_it_stopped_resumes(commit, name, work, cli, monkeypatch):
    monkeypatch.chdir(work[commit])
    run, command = Path("stopped", name), RELEASES[commit][name]
    logged = rows_of(run)
    for stop in ("--stop-at 4", ""):
        assert ("Resuming" in cli(command, "--out", run, stop).err) == bool(logged)
    summary = read_json(run / "summary.json")
    assert summary["finished"] and rows_of(run)[: len(logged)] == logged
    assert [row["step"] for row in rows_of(run)] == list(range(1, summary["steps"] + 1))
    assert ft.load(run).model.vocab == 256
    if name in SAME_METHOD:
        found, expected = ft.load(run), ft.load(Path("unbroken", name))
        assert_close((found.params, found.masks), (expected.params, expected.masks), 1e-5)
    if name == "own-split":
        assert "earlier release" in summary["not_held_out"]


def test_a_config_from_before_an_option_brings_its_method_and_typed_options_win(work, cli, monkeypatch):
    monkeypatch.chdir(work["25aeea1"])
    shutil.copy("unbroken/prune-train/config.json", "recipe.json")
    options = plan_of(cli("prune-train --config recipe.json --out new --dry-run --lr 0.5").out)[1]
    assert (options["lr"], options["repair"], options["score"]) == (0.5, False, "attribution")
