"""Real processes under torchrun, against one process."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import functrain as ft
import on_ranks
from functrain_recipes.cli import main
from helpers import assert_close, assert_same_bits, plan_of, read_json, rows_of, untimed
from wrapped_families import published

pytestmark = pytest.mark.xdist_group("ranks")

ODD = {
    "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 27, "intermediate_size": 45, "head_dim": 6,
    "num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": 257, "max_position_embeddings": 256,
    "tie_word_embeddings": True, "initializer_range": 0.1,
}  # fmt: skip
"""Two ranks divide neither the widths nor the vocabulary."""

TEXT = "--data {text} --length 16 --eval-windows 3 --batch-size 6"
RUNS = {
    "prune-train": f"prune-train --model {{odd}} {TEXT} --steps 8 --no-pack --random-scaling "
    "--teacher self --save-mask",
    "diagnose": f"diagnose --model tiny-gpt2 {TEXT} --steps 4 --dropout 0.1 --random-scaling --optimizer sgdm "
    "--probes sharpness@4 gradient_noise@2 --micro-batch-size 2",
    "connectome": f"connectome --model tiny-connectome {TEXT} --steps 3 --num-generations 2 --pruning-strategy global",
    "pretrain": f"pretrain --init-from {{odd}} --init-method largest {TEXT} --steps 3 --fully-train-embs",
    "shrink": f"shrink --model {{odd}} {TEXT} -a 12 -f 31 -k 2 --calib-size 5 --prune-tokens 400 --steps 2 "
    "--teacher self",
    "size": f"shrink --model {{odd}} {TEXT} --max-parameters 70% -k 1 --calib-size 5 --steps 2 --data self",
    "taylor": f"shrink --model {{odd}} {TEXT} -f 31 -k 1 --calib-size 5 --prune-mode taylor --mode prune",
    "compress": f"compress --model {{even}} {TEXT} --calib-size 15 --sparse-fmt sparsegpt --quant-cfg INT4_AWQ_CFG",
    # Adam would turn a gradient that is mere rounding into a whole step, of either sign.
    "finetune": "finetune --model {odd} --data {records} --steps 3 --batch-size 6 --pattern 2:4 --add-tokens <new> "
    "--optimizer sgdm",
    "lora": "finetune --model {odd} --data {records} {text}:0.5 --steps 3 --batch-size 6 --lora-rank 3 "
    "--chat-template chatml --optimizer sgdm",
    "quantized": "finetune --model {small} --data {records} --steps 3 --batch-size 6 --optimizer sgdm",
    "wrapped": "finetune --model {hybrid} --data {records} --steps 2 --batch-size 6 --optimizer sgdm",
    "wrapped-compress": f"compress --model {{gemma}} {TEXT} --calib-size 15 --sparse-fmt wanda",
}
PRINTING = {
    "eval": "eval --model {small} --data {text} --length 16 --windows 7 --batch-size 1",
    "compare": "compare {even} {small} --data {text} --length 16 --windows 7 --batch-size 1",
    "rouge": "eval --model {odd} --data {records} --windows 5 --batch-size 2 --max-new-tokens 6",
}
GGUF = f"quantize --model {{odd}} {TEXT} --calib-size 15 --batch-size 2 --max-size 28KB --tokenizer bytes"
SEVERAL = f"{GGUF} --max-size 30KB"
WAYS = {"replicated": "", "sharded": "--shard"}


def launch(*arguments, ranks=2, agent=("--standalone",)):
    command = [sys.executable, "-m", "torch.distributed.run", *agent, f"--nproc-per-node={ranks}", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def outcome(process):
    try:
        return process.communicate(timeout=600)[0], process.returncode
    finally:
        process.terminate()


def job(folder, commands, *more, ranks=2):
    (folder / "commands.json").write_text(json.dumps(commands))
    output, status = outcome(launch(on_ranks.__file__, folder, "commands", *more, ranks=ranks))
    assert status == 0, output + "".join(file.read_text()[-300:] for file in folder.glob("*.log"))


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """The inputs, and `words(command)`, which fills in their paths."""
    folder = tmp_path_factory.mktemp("given")
    paths = {name: folder / name for name in ("odd", "even", "small")}
    paths |= {"text": folder / "text.jsonl", "records": folder / "records.json"}
    paths |= {"hybrid": published("qwen3_5_moe", folder / "hybrid"), "gemma": published("gemma4", folder / "gemma")}
    ft.save(paths["odd"], ft.load(ODD, tokenizer="bytes"))
    even = ft.load(
        ODD | {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "num_attention_heads": 4}, tokenizer="bytes"
    )
    ft.save(paths["even"], even)
    windows = [ft.losses.token_batch(torch.arange(200).view(4, 50))]
    small = ft.compress(even, windows, method="wanda", format="INT4_AWQ_CFG")
    ft.save(paths["small"], small)
    lines = (json.dumps({"text": f"{n} squared is {n * n}, I think"[: 4 + n % 23]}) for n in range(300))
    paths["text"].write_text("\n".join(lines))
    records = [{"instruction": f"Count to {n}", "output": " ".join(map(str, range(n % 9 + 1)))} for n in range(24)]
    paths["records"].write_text(json.dumps(records))
    return lambda command: [word.format(**paths) for word in shlex.split(command)]


@pytest.fixture(scope="module")
def two(given, tmp_path_factory):
    """Everything that two ranks run."""
    folder = tmp_path_factory.mktemp("two")
    commands = {
        f"{name}-{way}": given(f"{command} {flag}" + f" --out {folder}/{name}-{way}" * (name in RUNS))
        for name, command in (RUNS | PRINTING).items()
        for way, flag in WAYS.items()
    }
    commands["stopped"] = given(f"{RUNS['prune-train']} --shard --stop-at 3 --out {folder}/stopped")
    commands["export"] = given(f"export {folder}/prune-train-sharded --shard --out {folder}/exported")
    commands |= {f"gguf-{way}": given(f"{GGUF} {flag} --out {folder}/gguf-{way}") for way, flag in WAYS.items()}
    commands |= {
        f"several-{way}": given(f"{SEVERAL} {flag} --out {folder}/several-{way}") for way, flag in WAYS.items()
    }
    commands["uneven"] = given(f"{RUNS['diagnose']} --batch-size 5 --out {folder}/uneven")
    commands["different"] = given(f"{RUNS['diagnose']} --seed RANK --out {folder}/different")
    commands["generate"] = given("generate --model tiny-llama")
    job(folder, commands, "steps", "overlays", "apart")
    return folder


@pytest.fixture(scope="module")
def one(given, tmp_path_factory):
    """The folder of a run in this process."""
    folder = tmp_path_factory.mktemp("one")

    def run(name):
        if not (folder / name).exists():
            main(given(f"{RUNS[name]} --out {folder / name}"))
        return folder / name

    return run


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_quantize_to_the_size_and_damage_of_one(way, two, given, tmp_path):
    main(given(f"{GGUF} --out {tmp_path}"))
    summary, alone = (read_json(run / "summary.json") for run in (two / f"gguf-{way}", tmp_path))
    assert summary["bytes"] == alone["bytes"] <= 28_000 and summary["kl"] == pytest.approx(alone["kl"], rel=0.2)


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_make_several_sizes_with_the_bits_of_a_run_for_one(way, two):
    run = two / f"several-{way}"
    assert (run / "odd-28KB.gguf").read_bytes() == (two / f"gguf-{way}/model.gguf").read_bytes()
    assert 28_000 < read_json(run / "summary.json")["files"]["odd-30KB"]["bytes"] <= 30_000


def assert_follows(run, expected):
    rows, wanted = untimed(rows_of(run)), untimed(rows_of(expected))
    assert len(rows) == len(wanted)
    for row, other in zip(rows, wanted, strict=True):
        assert row == pytest.approx(other, rel=2e-3, abs=2e-4)
        assert row["loss"] == pytest.approx(other["loss"], rel=1e-5)
    summary, other = read_json(run / "summary.json"), read_json(expected / "summary.json")
    assert summary["eval/loss"] == pytest.approx(other["eval/loss"], rel=1e-5)
    assert all(summary[name] == other[name] for name in ("nonzeros", "bytes", "tokens", "stored_parameters"))
    if summary["steps"] or (expected / "checkpoints").exists():  # a one-shot run keeps none
        assert_same_bits(ft.load_checkpoint(run).state.masks, ft.load_checkpoint(expected).state.masks)
    model, other = ft.load(run), ft.load(expected)
    assert_same_bits(model.masks, other.masks)
    assert_close(model.params, other.params, 2e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", RUNS)
def test_3_two_ranks_follow_one(name, way, one, two):
    run = two / f"{name}-{way}"
    assert "Model:" in (two / f"{name}-{way}-0.log").read_text()
    assert (two / f"{name}-{way}-1.log").read_text() == ""
    assert_follows(run, one(name))
    if not name.endswith("compress"):
        parts = [load_file(file) for file in ft.load_checkpoint(run).folder.glob("shard-*")]
        assert sum("params/embed.weight" in part for part in parts) == (2 if way == "sharded" else 1)
    assert sorted(file.name for file in run.iterdir()) == sorted(file.name for file in one(name).iterdir())


@pytest.mark.parametrize("name", PRINTING)
def test_eval_on_two_ranks_prints_what_one_does(name, given, two, cli):
    expected = json.loads(cli(*given(PRINTING[name])).out)
    for way in WAYS:
        found = json.loads((two / f"{name}-{way}-0.log").read_text().splitlines()[-1])
        assert found == (list(map(pytest.approx, expected)) if name == "compare" else pytest.approx(expected))


@pytest.mark.parametrize("setup", on_ranks.SETUPS, ids="-".join)
def test_3_the_step_on_two_ranks_skips_cuts_and_probes_as_on_one(setup, two):
    expected, whole = on_ranks.trained(*setup)
    assert expected["0/skipped"] == 1 and expected["1/1/loss"].isnan()
    first, second = (torch.load(two / f"steps-{rank}.pt") for rank in (0, 1))
    for key in (key for key in first if key[:2] == setup):
        (found, held), shard = first[key], key[2]
        # SOAP's eigenvectors of nearly equal eigenvalues move by 1e-4 when the weights move by their last bit.
        assert_close(found, expected, 1e-3 if setup[1] == "soap" else 1e-7)
        assert_same_bits(second[key][0], found)
        assert held < 0.56 * whole if shard else held == whole


def test_3_a_users_pass_and_overlay_give_on_two_ranks_what_they_do_on_one(two):
    for rank in (0, 1):
        assert_close(torch.load(two / f"overlays-{rank}.pt"), [on_ranks.overlaid()] * 2, 1e-7)


def test_a_run_saved_on_two_ranks_goes_on_with_one_and_with_three(given, one, two, cli, tmp_path):
    folders = {name: shutil.copytree(two / "stopped", tmp_path / name) for name in ("one", *WAYS, "incomplete")}
    files = [*(two / "stopped/checkpoints/step-000003").glob("*.*")]
    assert {file.suffix for file in files} == {".json", ".safetensors"} and len(files) == 3
    assert "from step 3" in cli(*given(RUNS["prune-train"]), "--out", folders["one"]).err
    next(folders["incomplete"].glob("checkpoints/step-000003/shard-00002-*")).unlink()
    flags = WAYS | {"incomplete": "--shard"}
    job(tmp_path, {n: given(f"{RUNS['prune-train']} {flags[n]} --out {folders[n]}") for n in flags}, ranks=3)
    for name in ("one", *WAYS):
        assert_follows(folders[name], one("prune-train"))
    for rank in range(3):
        assert re.search(r"lacks its shard shard-00002.*\nstatus 2", (tmp_path / f"incomplete-{rank}.log").read_text())


def test_a_sharded_export_is_the_runs_own(two):
    found, expected = (
        load_file(two / name / "model.safetensors") for name in ("exported", "prune-train-sharded/model")
    )
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("uneven", "5 rows cannot be split evenly over 2 ranks.* 4 or 6"),
        ("different", "different options: --seed is 0 on rank 0 and 1 on rank 1"),
        ("generate", "without torchrun"),
    ],
)
def test_a_mistake_is_one_message_on_every_rank(name, message, two):
    for rank in (0, 1):
        assert re.fullmatch(f"functrain .*{message}.*\nstatus 2\n", (two / f"{name}-{rank}.log").read_text())
    assert not (two / name).exists()


def on_two_nodes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}")
    agents = [
        launch("-m", "functrain_recipes", *arguments, ranks=1, agent=(*meeting, f"--node-rank={n}")) for n in (0, 1)
    ]
    return [SimpleNamespace(output=output, status=status) for output, status in map(outcome, agents)]


def test_two_nodes_give_the_bits_of_two_ranks_on_one_also_after_a_sigterm(given, two, tmp_path):
    command = [*given(RUNS["prune-train"]), "--shard", "--out", tmp_path, "--probes", f"{on_ranks.__file__}:sigterm"]
    nodes = on_two_nodes(*command)
    assert "Interrupted, and saved at step 3" in nodes[0].output
    assert all(node.status and "SIGTERM" in node.output for node in nodes)
    assert [row["step"] for row in rows_of(tmp_path)] == [1, 2, 3]
    nodes = on_two_nodes(*command)
    assert [node.status for node in nodes] == [0, 0], nodes
    assert "Model:" in nodes[0].output and "Model:" not in nodes[1].output
    expected = two / "prune-train-sharded"
    assert untimed(rows_of(tmp_path)) == untimed(rows_of(expected))
    assert (tmp_path / "model/model.safetensors").read_bytes() == (expected / "model/model.safetensors").read_bytes()


def test_a_rank_that_fails_ends_the_other_node_with_its_cause(given, tmp_path):
    waiting, failed = on_two_nodes(
        *given(RUNS["diagnose"]), "--out", tmp_path, "--probes", f"{on_ranks.__file__}:crash"
    )
    assert waiting.status and "Rank 1 stopped the job: ZeroDivisionError: a fault of rank one's own" in waiting.output
    assert failed.status and "ZeroDivisionError" in failed.output


def test_a_checkpoint_on_disks_that_are_not_shared_is_refused(two):
    for rank in (0, 1):
        assert "Use a disk that every node sees" in (two / f"disk-{rank}/error").read_text()
    assert not (two / "disk-0/saved").exists()


def test_a_dry_run_plans_for_any_number_of_ranks(cli, refused):
    def state_and_peak(flags):
        (row,) = plan_of(cli(f"pretrain --preset published --optimizer adamw --dry-run {flags}").out)[0]
        return int(row["parameters"]), float(row["state GB/rank"]), float(row["least GB/rank"])

    count, state, peak = state_and_peak("")
    assert state == pytest.approx(12 * count / 1e9, abs=0.01) and peak > 16 * count / 1e9
    assert state_and_peak("--ranks 8")[1] == state
    _, share, lower = state_and_peak("--ranks 8 --shard")
    assert share == pytest.approx(state / 8, abs=0.01) and lower < peak
    assert "cannot be split" in refused("pretrain --preset published --dry-run --ranks 7")
    assert "torchrun" in refused("pretrain --ranks 2")


def test_the_trainers_batch_and_fsdp_count_the_ranks(given, cli):
    flags = "--fsdp 'full_shard auto_wrap' --per_device_train_batch_size 2 --gradient_accumulation_steps 3 --ranks 4"
    options = plan_of(cli(*given("finetune --model {odd} --data {records} --dry-run"), flags).out)[1]
    assert (options["shard"], options["batch_size"], options["micro_batch_size"]) == (True, 24, 2)
