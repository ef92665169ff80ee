"""The command line, as a user types it."""

import json
import math
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch

import functrain as ft
from functrain_recipes import diagnose, prune_train
from functrain_recipes.cli import COMMANDS, main
from helpers import (
    CONFIGS,
    REFERENCE,
    assert_close,
    bundle_of,
    plan_of,
    plots_of,
    read_json,
    rows_of,
    snapshot,
    stock,
    tokens,
)


@pytest.fixture(scope="module")
def pruned(tmp_path_factory, corpus):
    """A run typed with the original's spellings."""
    out = tmp_path_factory.mktemp("runs") / "pruned"
    flags = "--max_steps=20 --max_length 16 --accumulations 2 --micro_batch_size 3 --logging_steps 2 --save_steps 5 "
    flags += (
        "--limit_checkpoints -1 --use_streaming False --save_mask --lr 0.01 --residual-sparsity 0.2 --probes cosines"
        " --no-repair"
    )
    main(["prune-train", "--model_name", "tiny-llama", "--data", str(corpus), "--output_dir", str(out), *flags.split()])
    return out


@pytest.mark.parametrize(("off", "on"), [("neuron", "residual"), ("residual", "neuron")])
def test_minus_one_steps_between_cuts_turns_that_kind_off(off, on, cli, corpus, tmp_path):
    flags = f"--model tiny-llama --steps 2 --length 16 --calib-size 2 --{off}-prune-steps -1"
    cli("prune-train", flags, "--data", corpus, "--out", tmp_path / "run")
    summary = read_json(tmp_path / "run" / "summary.json")
    assert summary[f"{off}_sparsity"] == 0 and summary[f"{on}_sparsity"] > 0.2


def test_the_run_folder(pruned):
    options, rows, summary = (
        read_json(pruned / "config.json")["options"],
        rows_of(pruned),
        read_json(pruned / "summary.json"),
    )
    assert (options["batch_size"], options["warmup"], options["pruning_warmup_steps"]) == (6, 2, 2)
    assert [row["step"] for row in rows] == list(range(2, 21, 2)) and len(list((pruned / "checkpoints").iterdir())) == 4
    wanted = {"loss", "lr", "step_seconds", "neuron_sparsity", "residual_sparsity", "cosine/(g_t, Delta_t)"}
    assert all(row.keys() >= wanted and row["tokens"] == 96 * row["step"] for row in rows)
    assert rows[0]["lr"] == 0.01 and rows[3]["neuron_sparsity"] < rows[4]["neuron_sparsity"] == 0.5

    theirs = stock(pruned / "model")
    assert summary["stored_parameters"] == theirs.num_parameters() >= summary["parameters"]
    assert summary["nonzeros"] == sum(int(p.count_nonzero()) for p in theirs.parameters())
    assert summary["bytes"] == (pruned / "model/model.safetensors").stat().st_size < summary["before"]["bytes"]
    assert summary["eval/loss"] < summary["before"]["eval/loss"] and summary["latency_seconds"] > 0
    assert plots_of(pruned / "report.html").keys() >= {"Loss", "Sparsity", "Step time (seconds)", "width/mlp"}
    assert "skipped" not in plots_of(pruned / "report.html")
    assert "://" not in (pruned / "report.html").read_text()


def test_the_files_that_the_originals_scripts_read(pruned):
    neurons, residual = (
        read_json(pruned / "pruned_neurons_order.json"),
        read_json(pruned / "pruned_residuals_order.json"),
    )
    assert read_json(pruned / "final_metrics.json") == {
        "final_neuron_sparsity": 0.5,
        "final_residual_sparsity": 7 / 32,
        "total_steps": 20,
    }
    assert read_json(pruned / "training_args.json")["steps"] == 20
    masks, original = torch.load(pruned / "mask.pt"), dict(stock(REFERENCE / "tiny-llama").named_parameters())
    assert {name: mask.shape for name, mask in masks.items()} == {name: leaf.shape for name, leaf in original.items()}
    assert sum(int(mask.sum()) for mask in masks.values()) == read_json(pruned / "model_stats.json")["n_params"]
    assert (~masks["model.norm.weight"]).nonzero().flatten().tolist() == sorted(residual)
    dead = (~masks["model.layers.1.mlp.down_proj.weight"].any(0)).nonzero().flatten().tolist()
    assert dead == sorted(neuron for layer, neuron in neurons if layer == 1)


def test_export_eval_and_generate_chain_through_model(pruned, cli, corpus, tmp_path):
    cli("export", pruned / "checkpoints/step-000005", "--out", tmp_path / "early")
    saved = ft.load_checkpoint(pruned / "checkpoints/step-000005")
    assert_close(stock(tmp_path / "early")(tokens()).logits, saved.model.apply(saved.state.params, tokens()), 1e-5)

    theirs, ids = stock(pruned / "model"), torch.tensor(list(corpus.read_bytes()))
    windows = ids[: len(ids) // 50 * 50].view(-1, 50)
    for limit, flags in ((3, ("--windows", 3)), (len(windows), ())):
        found = json.loads(cli("eval", "--model", pruned / "model", "--data", corpus, "--length", 50, *flags).out)
        loss = theirs(windows[:limit], labels=windows[:limit]).loss.item()
        assert found == pytest.approx(
            {"perplexity": math.exp(loss), "loss": loss, "tokens": 49 * limit, "windows": limit}, rel=1e-5
        )

    expected = bytes(theirs.generate(ids[None, :6], max_new_tokens=9, do_sample=False)[0].tolist()).decode()
    assert cli("generate", "--model", pruned, "--prompt 'def f0'", "--max-new-tokens", 9).out == expected + "\n"
    cli("prune-train --model", pruned, "--data", corpus, "--steps 1 --dtype bfloat16 --remat --out", tmp_path / "again")
    assert read_json(tmp_path / "again/summary.json")["width/residual"] == 18


def test_config_starts_from_a_runs_options_and_derives_again(pruned, cli, tmp_path):
    flags = ("--config", pruned / "config.json", "--steps", 100, "--out", tmp_path / "new", "--dry-run")
    plan, options = plan_of(cli("prune-train", *flags).out)
    assert (
        plan[1]["parameters"] == str(read_json(pruned / "summary.json")["parameters"]) and plan[1]["tokens"] == "9600"
    )
    assert (options["lr"], options["probes"], options["warmup"], options["save_every"]) == (0.01, ["cosines"], 10, 5)
    assert not (tmp_path / "new").exists()


def test_presets_and_switches():
    options = prune_train.COMMAND.parse(["--preset", "published", "--accumulations", "8", "--micro-batch-size", "2"])
    assert (options.steps, options.residual_prune_steps, options.batch_size, options.streaming) == (
        30_000,
        18,
        16,
        True,
    )
    for words, on in ((["False"], False), (["true"], True), ([], True)):
        assert diagnose.COMMAND.parse(["--random_scaling", *words, "--steps", "3"]).random_scaling is on


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, cli):
    assert command in cli().out and f"functrain {command}" in cli(command, "--help").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model ./nowhere", "no model './nowhere'"),
        ("--model .", "no config.json"),
        ("--model dynamic", "'rope_type'='dynamic': {'factor'}"),
        ("--model untokenized", "--tokenizer"),
        ("--data nowhere.txt", "No file or folder matches 'nowhere.txt'"),
        ("--data runs/nowhere.jsonl", "No file or folder matches"),
        ("--data builtin:rust", "builtin:python"),
        ("--data rows.jsonl --text-column body", "no column 'body'. It has 'text'"),
        ("--data rows.jsonl", "too little text"),
        ("--eval-data rows.jsonl", "too little text"),
        ("--where language", "COLUMN=VALUE"),
        ("--neuron-prune-steps 5 --neuron-prune-number 1", "only 4 of 48 units are gone by step 20"),
        ("--pruning-warmup-steps 20", "cannot reach its target"),
        ("--neuron-sparsity 0.99", "keeps at least 1"),
        ("--neuron-sparsity 50", "--neuron-sparsity is 50"),
        ("--model tiny-gpt2 --residual-sparsity 0.25", "LayerNorm"),
        ("--length 65", "64 positions"),
        ("--dtype float16", "bfloat16"),
        ("--device cuda:99", "--device cuda:99"),
        ("--steps 0", "--steps is 0"),
        ("--steps many", "--steps: invalid"),
        ("--stepz 3", "--stepz, 3 Perhaps you meant: --steps"),
        ("--score best", "attribution"),
        ("--lr nan", "--lr"),
        ("--batch_size 4 --accumulations 8", "--batch-size 32 --micro-batch-size 4"),
        ("--probes sharpnes", "There are: diagnostics, convexity"),
        ("--probes adam_sharpness --optimizer sgdm", "--optimizer adamw"),
        ("--max-token-share 0.01", "rejects nearly every batch"),
        ("--config rows.jsonl", "not the config.json of a run"),
        ("--config nowhere.json", "nowhere.json"),
        ("--out rows.jsonl", "is a file"),
        ("--out dynamic", "not a functrain run"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(flags, cause, refused, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"text": "short"}\n')
    (tmp_path / "dynamic").mkdir()
    (tmp_path / "dynamic/config.json").write_text(json.dumps(CONFIGS["llama"] | {"rope_scaling": {"type": "dynamic"}}))
    ft.save("untokenized", bundle_of(CONFIGS["llama"] | {"vocab_size": 300}))
    before = snapshot(tmp_path)
    assert cause in refused("prune-train", "--model", "tiny-llama", "--data", corpus, "--steps", 20, *flags.split())
    assert snapshot(tmp_path) == before and not (tmp_path / "runs").exists()


def test_an_out_that_holds_a_different_run_is_left_alone(cli, refused, corpus, tmp_path):
    data, model = shutil.copy(corpus, tmp_path), tmp_path / "model"
    ft.save(model, ft.load("tiny-llama"))
    flags = ("--model", model, "--data", data, "--steps", 4, "--out", tmp_path / "run")
    cli("prune-train", *flags, "--stop-at", 2)
    before = snapshot(tmp_path / "run")
    assert "steps is 4 there and 3 here" in refused("prune-train", *flags, "--steps", 3)
    assert "made by prune-train" in refused("diagnose", *flags)
    ft.save(model, ft.load("tiny-llama", key=1), overwrite=True)
    assert "the starting model changed" in refused("prune-train", *flags)
    (tmp_path / corpus.name).write_text(corpus.read_text().replace("f9_9", "g9_9"))
    assert "the data changed" in refused("prune-train", *flags)
    assert "not an empty folder" in refused("export", tmp_path / "run", "--out", tmp_path / "run")
    assert snapshot(tmp_path / "run") == before


def test_diagnose_with_every_probe_and_a_users_own(cli, corpus, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import functrain as ft\n@ft.probes.probe\ndef size(view):\n    return {'<b>$x$': ft.tree.norm(view.params)}"
    )
    probes = (
        f"convexity,smoothness sharpness@4 adam-sharpness@4 gradient_noise cosines by_layer {tmp_path}/mine.py:size@3"
    )
    flags = ("--model tiny-gpt2 --data", corpus, "--steps 4 --length 8 --no-shuffle --no-pack --batch-size 2")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in tokens(20).tolist()))
    first, second = tmp_path / "_$a$ <i>", tmp_path / "b"
    cli(
        "diagnose",
        *flags,
        "--data",
        tmp_path / "rows.jsonl",
        "--out",
        first,
        "--random-scaling",
        "--probes",
        *probes.split(),
    )
    cli("diagnose", *flags, "--data", tmp_path / "rows.jsonl", "--out", second, "--optimizer sgdm --probe-every 2")

    scaled, plain = ft.load_metrics(first), ft.load_metrics(second)
    assert scaled.keys() >= read_json(REFERENCE / "random-scaling.json")["adamw"]["steps"][0].keys() | {
        "clip_factor",
        "batches",
    }
    assert np.isnan(scaled["sharpness"]).tolist() == [True, True, True, False] and scaled["<b>$x$"][2] > 0
    assert len(set(scaled["norm/s_t"])) == 4 and np.abs(scaled["sancheck/|Delta_t|"]).max() < 1e-5
    np.testing.assert_equal(plain["norm/s_t"], [np.nan, 1, np.nan, 1])

    cli("report", first, second, "--out", tmp_path / "both.html")
    page, drawn = (tmp_path / "both.html").read_text(), plots_of(tmp_path / "both.html")
    assert "<i>" not in page and "<b>" not in page and "&lt;b&gt;$x$" in drawn and "sgdm" in page
    assert all(label in drawn["norm/s_t"] for label in (">_$a$ &lt;i&gt;<", ">b<"))


def test_the_real_loggers_get_every_metric_offline(cli, corpus, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = tmp_path / "run"
    flags = ("--model", "tiny-gpt2", "--data", corpus, "--steps", 4, "--probes", "smoothness", "--out", run)
    for stop in (("--stop-at", 2), ()):
        cli("diagnose", *flags, "--wandb", "--wandb-project", "mine", "--tensorboard", *stop)
    wandb.teardown()
    rows = rows_of(run)
    assert rows[0]["smoothness/ratio"] is None

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in rows[-1].keys() - {"step"}:
        expected = {row["step"]: row[name] for row in rows if row.get(name) is not None}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(expected)

    records = [
        Record.FromString(data) for file in sorted(run.glob("wandb/offline-*/*.wandb")) for data in log_records(file)
    ]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    assert [{k: v for k, v in row.items() if not k.startswith("_")} for row in history if row] == rows
    assert len({(r.run.project, r.run.run_id) for r in records if r.run.project == "mine"}) == 1


def log_records(file):
    """wandb's offline log is LevelDB's: after a 7-byte header, blocks of 32 KiB with fragments of records."""
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield record
            record = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def test_a_recipe_runs_when_copied_out(corpus, tmp_path, monkeypatch):
    script = shutil.copy(diagnose.__file__, tmp_path / "mine.py")
    monkeypatch.setattr(
        sys, "argv", f"mine.py --model tiny-llama --steps 1 --data {corpus} --out {tmp_path}/run".split()
    )
    runpy.run_path(str(script), run_name="__main__")
    start = ft.load("tiny-llama").params
    assert ft.tree.norm(ft.tree.sub(ft.load(tmp_path / "run").params, start)) > 0


def test_the_demo_prunes_and_names_its_report(cli, tmp_path):
    out = cli("demo", "--steps", 4, "--out", tmp_path).out
    assert "held-out loss" in out and str(tmp_path / "pruned/report.html") in out
    assert read_json(tmp_path / "pruned/summary.json")["neuron_sparsity"] == 0.75
