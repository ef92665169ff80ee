"""The `shrink` command, `--teacher` and `--dry-run`."""

import json
import subprocess
import sys

import pytest
import torch

import functrain as ft
from functrain_recipes import shrink
from functrain_recipes.cli import main
from helpers import (
    CONFIGS,
    FAMILIES,
    MIXTURES,
    assert_close,
    assert_same_bits,
    bundle_of,
    plan_of,
    plots_of,
    read_json,
    rows_of,
    stock,
    tokens,
    untimed,
)  # fmt: skip

SMALL = "-l 16 -g 2 -n 4 --calib-size 6"
LLAMA_2 = {"model_type": "llama", "max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("runs") / "shrunk"
    words = f"shrink --model tiny-llama {SMALL} -a 8 -f 24 -k 3 --prune-tokens 384 --ft-tokens 0.128K --lr 0.003"
    words += f" --teacher self -d {corpus}"
    main([*words.split(), "--out", str(out)])
    return words, out


def test_the_shots_follow_the_plan_and_each_leaves_a_stock_model(shrunk, cli):
    words, out = shrunk
    plan, summary, rows = plan_of(cli(words, "--dry-run").out)[0], read_json(out / "summary.json"), rows_of(out)
    assert [(row["heads"], row["MLP"], row["steps"]) for row in plan[1:]] == [
        ("4", "40", "2"), ("4", "32", "4"), ("1", "24", "6"), ("1", "24", "4"),
    ]  # fmt: skip
    assert [row["step"] for row in rows] == [row["batches"] for row in rows] == list(range(1, 17))
    peaks = [max(row["lr"] for row in rows if row["stage"] == stage) for stage in (1, 2, 3, 4)]
    assert peaks == pytest.approx([0.002, 0.003, 0.003, 0.003])
    assert rows[-1]["loss"] == pytest.approx((rows[-1]["kl"] + rows[-1]["next_token_loss"]) / 2)

    for folder, row, stage in zip(
        ("stages/1", "stages/2", "stages/3", "model"), plan[1:], summary["stages"], strict=True
    ):
        theirs = stock(out / folder)
        assert theirs.num_parameters() == int(row["parameters"]) == stage["stored_parameters"]
        assert stage["bytes"] == (out / folder / "model.safetensors").stat().st_size
        cache = theirs(tokens(1, 1)).past_key_values.layers
        assert stage["kv_cache_bytes_per_token"] == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache)
        assert stage["latency_seconds"] > 0 and stage["eval/perplexity"] != stage["start"]["eval/perplexity"]
    assert plots_of(out / "report.html").keys() >= {"Perplexity by stage", "KV-cache bytes a token by stage"}


def test_2_stopping_in_mid_shot_and_carrying_on_by_modes_gives_the_same_bits(shrunk, cli, refused, tmp_path):
    words, whole = shrunk
    cli(words, "-m prune --stop-at 4 --out", tmp_path)
    assert "has shots left" in refused("shrink -m ft --out", tmp_path)
    command = [sys.executable, "-m", "functrain_recipes", *words.split(), "-m", "prune", "--out", tmp_path]
    subprocess.run(command, check=True)
    assert ft.run.finished_stages(tmp_path) == 3
    assert_same_bits(ft.load(tmp_path).params, ft.load(whole / "stages/3").params)
    assert "target_mlp_dim is 24 there" in refused("shrink -m ft -f 20 --out", tmp_path)
    cli("shrink -m ft --stop-at 14 --out", tmp_path)
    cli("shrink -m ft --out", tmp_path)
    assert_same_bits(ft.load_checkpoint(tmp_path).state, ft.load_checkpoint(whole).state)
    assert_same_bits(ft.load(tmp_path).params, ft.load(whole).params)
    assert untimed(rows_of(tmp_path)) == untimed(rows_of(whole))


def test_one_shot_calibrates_on_evenly_spaced_windows_and_scores_as_eval_does(cli, corpus, tmp_path):
    base, other = bundle_of("llama"), tmp_path / "other.txt"
    ft.save(tmp_path / "source", base)
    other.write_text(corpus.read_text().upper())
    flags = ("--model", tmp_path / "source", "-d", corpus, "--eval-data", other, "--out", tmp_path / "run")
    cli(f"shrink {SMALL} -s 50 -k 1 -m prune --prune-mode acts --ridge 0.01 --no-drift", *flags)
    ids = torch.tensor(list(corpus.read_bytes()))
    windows = ids[: len(ids) // 16 * 16].view(-1, 16)
    chosen = ft.losses.token_batch(windows[[i * len(windows) // 6 for i in range(6)]])
    method = [ft.passes.narrow({"group": 1, "mlp": 24}, "acts"), ft.passes.refit(ridge=0.01, drift=False)]
    expected = ft.passes.run(base, [chosen], method).params
    assert_close(ft.load(tmp_path / "run").params, expected, 1e-3)
    scored = json.loads(cli("eval --length 16 --windows 4 --model", tmp_path / "run", "--data", other).out)
    assert read_json(tmp_path / "run/summary.json")["eval/perplexity"] == pytest.approx(scored["perplexity"], rel=1e-5)

    assert plan_of(cli("shrink -m ft --ft-tokens 640 --dry-run --out", tmp_path / "run").out)[0][-1]["steps"] == "20"
    (tmp_path / "new.txt").write_text(corpus.read_text().title())
    cli("shrink -m ft --steps 2 --optimizer sgdm -d", tmp_path / "new.txt", "--out", tmp_path / "run")
    assert len(rows_of(tmp_path / "run")) == 2
    assert read_json(tmp_path / "run/config.json")["earlier"][0]["options"]["data"] == str(corpus)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_shrinks_in_two_shots_and_goes_on_to_other_commands(family, cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.run._fit.write_report", lambda out: None)
    ft.save(tmp_path / "source", bundle_of(family))
    heads, cut = (4, "-f 24") if family == "olmo2" else (2, "-s 50" + " --target-experts 3" * (family in MIXTURES))
    flags = f"shrink {SMALL} {cut} -k 2 -p taylor --prune-tokens 128 -t 0 --model"
    cli(flags, tmp_path / "source", "-d", corpus, "--out", tmp_path / "run")
    found = ft.load(tmp_path / "run")
    assert ft.prune.Widths.of(found.axes, found.params).heads == heads and len(rows_of(tmp_path / "run")) == 2
    assert all(len(found.params[f"{router}.weight"]) == 3 for router in found.model.routers)
    cli("generate --max-new-tokens 2 --model", tmp_path / "run")
    flags = "prune-train --steps 2 --length 8 --eval-windows 2 --residual-sparsity 0 --model"
    cli(flags, tmp_path / "run", "--data", corpus, "--teacher", tmp_path / "source", "--out", tmp_path / "next")
    assert rows_of(tmp_path / "next")[0]["kl"] > 0


@pytest.mark.parametrize("command", ["diagnose", "pretrain", "connectome --num-generations 1"])
def test_the_teacher_self_is_the_model_as_loaded(command, cli, corpus, tmp_path):
    flags = "--model tiny-llama --steps 2 --length 8 --batch-size 2 --eval-windows 2 --teacher self --lr 0.01"
    cli(command, flags, "--data", corpus, "--out", tmp_path)
    first, second = (row["kl"] for row in rows_of(tmp_path))
    assert abs(first) < 1e-6 < 1e-3 < second


def test_a_dry_run_needs_nothing_but_the_config(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "big").mkdir()
    (tmp_path / "big/config.json").write_text(json.dumps(LLAMA_2))
    plan, options = plan_of(cli("shrink --preset published --model big --data nowhere --dry-run").out)
    assert [row["steps"] for row in plan[1:]] == ["238", "306", "374", "442", "510", "579", "647", "715", "190734"]
    assert (plan[0]["parameters"], plan[-1]["heads"], plan[-1]["MLP"]) == ("6738415616", "16", "3072")
    assert options["lr"] == 5e-5 and not options["repair"]
    for command in ("prune-train", "diagnose", "pretrain", "connectome"):
        assert plan_of(cli(command, "--model big --dry-run").out)[0][0]["parameters"] == "6738415616"
    assert [path.name for path in tmp_path.iterdir()] == ["big"]


@pytest.mark.parametrize(
    "flags", ["--max-parameters 50%", "--max-parameters 0.4M --widths-by-layer", "--target-layers 2 -f 96"]
)
def test_a_size_is_met_in_shots_and_a_stopped_run_resumes(flags, cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.run._fit.write_report", lambda out: None)
    words = f"shrink --model mini-llama {SMALL} -k 3 --prune-tokens 300 --steps 2 {flags} -d {corpus} --out"
    planned = plan_of(cli(words, tmp_path / "run", "--dry-run").out)[0][-1]
    cli(words, tmp_path / "unbroken")
    for stop in ("--stop-at 3", "--stop-at 9", ""):
        cli(words, tmp_path / "run", stop)
    found, theirs = ft.load(tmp_path / "run"), stock(tmp_path / "run/model")
    assert_same_bits(found.params, ft.load(tmp_path / "unbroken").params)
    if "layers" in flags:
        assert theirs.config.num_hidden_layers == 2 and theirs.num_parameters() == int(planned["stored"])
        assert float(planned["MB"]) == pytest.approx(
            (tmp_path / "run/model/model.safetensors").stat().st_size / 1e6, abs=0.01
        )
    else:
        assert 350_000 < (ft.tree.size(found.params) if "by-layer" in flags else theirs.num_parameters()) <= 410_176


@pytest.mark.parametrize("flags", ["95%", "62% -k 2 --widths-by-layer --target-layers 1"])
def test_a_shot_whose_own_size_is_not_possible_takes_the_nearest(flags, cli, corpus, tmp_path):
    cli(f"shrink --model tiny-llama {SMALL} --prune-tokens 0 -t 0 --max-parameters {flags} -d {corpus} --out", tmp_path)
    assert ft.tree.size(ft.load(tmp_path).params) <= int(flags[:2]) / 100 * 23_712


def test_training_that_does_harm_is_undone_also_across_a_stop_and_by_modes(cli, corpus, tmp_path):
    words = f"shrink --model tiny-llama {SMALL} -s 50 -k 3 --prune-tokens 384 --lr 3 -d {corpus} --out"
    assert "at step 0. So the result has the weights of that step" in cli(words, tmp_path / "run", "-m prune").err
    cli("shrink -m ft --steps 4 --stop-at 14 --out", tmp_path / "run")
    (best := tmp_path / "run/checkpoints/stage-4-best").rename(best.with_name(".stage-4-best.old"))  # as a kill can
    cli("shrink -m ft --out", tmp_path / "run")
    stages = read_json(tmp_path / "run/summary.json")["stages"]
    assert all(stage["eval/loss"] == stage["start"]["eval/loss"] for stage in stages)
    assert_same_bits(ft.load(tmp_path / "run").params, ft.load(tmp_path / "run/stages/3").params)
    assert "has diverged" in cli(words, tmp_path / "last", "-m prune --no-keep-best", status=2).err


def test_the_published_schedule_is_a_flag_away(cli):
    for flag in ("--no-repair", "--rising-lr"):
        plan = plan_of(cli("shrink --model tiny-llama -s 50 --dry-run", flag).out)[0]
        assert [float(row["peak lr"]) for row in plan[1:]] == [5e-5, 1e-4, 1.5e-4, 2e-4, 1e-4]


def test_the_short_options():
    options = shrink.COMMAND.parse(["-s", "62", "-t", "0.5", "-b", "2", "--eval_samples", "9"])
    assert (options.sparsity, options.micro_batch_size, options.eval_windows) == (0.62, 2, 9)
    assert shrink.COMMAND.parse(["--preset", "published", "-s", "25", "-f", "9"]).target_mha_dim is None
    assert shrink.token_count(options.ft_tokens) == 5 * 10**8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "nothing to cut"),
        ("-f 49", "present 48"),
        ("-a 40", "present 32"),
        ("-a 24", "nearest widths are: 16, 32"),
        ("--max-parameters 1M", "from 14,432, which the embedding and one block at its narrowest need, to the 23,712"),
        ("--max-parameters 10% --widths-by-layer", "from 14,432"),
        ("--max-parameters 100%", "nothing to cut"),
        ("--max-parameters 80MB", "not a number of parameters"),
        ("--max-parameters 80% -f 32", "chooses the widths itself"),
        ("-s 50 --widths-by-layer", "needs --max-parameters"),
        ("--target-layers 3", "from 1 to the present 2"),
        ("-s 0.5", "use --sparsity"),
        ("-s 50 --calib-size 400", "too little text for 400 calibration windows"),
        ("-s 50 --data builtin:python {corpus} --eval-data {corpus}", "nothing of that is left to train on"),
        ("-s 50 -m ft", "nothing to carry on from"),
        ("-s 50 -m tune", "'tune'"),
        ("-s 50 --prune-tokens lots", "not a number of tokens"),
        ("-s 50 -x llama", "--model"),
        ("-s 50 --teacher nowhere/at/all", "no model"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(flags, cause, refused, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refused(f"shrink --model tiny-llama {SMALL} -d", corpus, flags.format(corpus=corpus))
    assert not list(tmp_path.iterdir())


@pytest.mark.hub
def test_a_teacher_with_another_tokenizer_is_refused(refused, corpus, tmp_path):
    ft.save(tmp_path / "teacher", ft.load(CONFIGS["gpt2"], tokenizer="openai-community/gpt2"))
    for tokenizer in ("bytes", "HuggingFaceTB/SmolLM2-135M"):
        flags = ("--tokenizer", tokenizer, "--teacher", tmp_path / "teacher", "-d", corpus, "--out", tmp_path / "run")
        assert "another tokenizer" in refused("shrink --model tiny-llama -s 50", *flags)


def test_a_fine_tune_that_is_refused_leaves_the_shots_their_text(cli, refused, tmp_path):
    words = ("shrink --model tiny-llama -s 25 -k 2 --prune-tokens 256 --ft-tokens 2K --data self --out", tmp_path)
    cli(*words, "--length 16 --calib-size 4 --mode prune --stop-at 1")
    text = (tmp_path / "self.jsonl").read_bytes()
    assert "has shots left" in refused(*words, "--length 16 --calib-size 4 --mode ft")
    assert (tmp_path / "self.jsonl").read_bytes() == text
