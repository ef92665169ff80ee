"""Damage is never reported as success, and a card tells what really happened."""

import json
import random
from dataclasses import replace

import pytest
import torch

import functrain as ft
from functrain_recipes.cli import main
from helpers import assert_same_bits, bundle_of, read_json, rows_of, stock

CONFIG = ft.models.SIZES["tiny-llama"] | {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 256}
TEXT = "--length 16 --batch-size 4 --eval-windows 4"
TRAINING = {
    "finetune": "--no-keep-best",
    "pretrain": "",
    "diagnose": "",
    "connectome": "--num-generations 1",
    "prune-train": "",
    "shrink": "--no-keep-best -k 1 -s 25 --calib-size 4",
}


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    """A folder with a model that has learnt to copy a number's last digit, and with its records."""
    folder, numbers = tmp_path_factory.mktemp("copier"), random.Random(0).sample(range(100, 1000), 640)
    for name, part in (("train", numbers[40:]), ("test", numbers[:40])):
        records = [{"prompt": f"#{n}", "completion": f"{n % 10}!"} for n in part]
        (folder / f"{name}.json").write_text(json.dumps(records))
    ft.save(folder / "start", ft.load(CONFIG, tokenizer="bytes"))
    data = f"--data {folder}/train.json --eval-data {folder}/test.json"
    tuning = f"--model {folder}/start --steps 120 --batch-size 16 --lr 3e-3 --train-embeddings --out {folder}/tuned"
    main(f"finetune {data} {tuning}".split())
    return folder


def right_answers(model, records):
    """By transformers' greedy decoding."""
    theirs, right = stock(model), 0
    for question in ft.data.questions(ft.data.read_records(str(records)), ft.load(model).tokenizer, room=64):
        answer = [*question.answer.encode(), 0]
        written = theirs.generate(torch.tensor([question.prompt]), max_new_tokens=len(answer), do_sample=False)
        right += written[0, len(question.prompt) :].tolist() == answer
    return right


@pytest.mark.xdist_group("copier")
@pytest.mark.parametrize(
    "command",
    [
        "shrink -k 1 -t 0 -s 75 --no-repair --prune-mode random",
        "compress --pattern 1:8 --sparse-fmt sparse_magnitude",
        "prune-train --steps 1 --neuron-sparsity 0.95 --residual-sparsity 0.9 --score random",
    ],
)
def test_a_run_on_records_counts_the_answers_that_it_lost(command, copier, cli, tmp_path):
    data = f"--data {copier}/train.json --eval-data {copier}/test.json"
    printed = cli(command, data, "--model", copier / "tuned", "--out", tmp_path).out
    before, after = (right_answers(run / "model", copier / "test.json") for run in (copier / "tuned", tmp_path))
    summary = read_json(tmp_path / "summary.json")
    assert before >= 36 > after and (summary["before"]["exact_answers"], summary["exact_answers"]) == (before, after)
    message = f"badly damaged: it gets {after} of 40 answers exactly right, where the original got {before}"
    assert summary["verdict"] == "damaged" and message in printed.splitlines()[-1]
    cli("export", tmp_path, "--out", tmp_path / "exported")
    assert all(message in (tmp_path / name / "README.md").read_text() for name in ("model", "exported"))


@pytest.mark.xdist_group("copier")
def test_every_command_gives_one_model_one_figure(copier, cli, tmp_path):
    words = ("--data", copier / "train.json", "--model", copier / "tuned", "--out")
    commands = ["quantize --format q8_0", "compress --quant-cfg INT8_DEFAULT_CFG", "shrink -k 1 -t 0 -f 120"]
    commands += ["finetune --steps 1", "prune-train --steps 1", "pretrain --steps 1"]
    figures = []
    for command in commands:
        cli(command, *words, out := tmp_path / command.split()[0])
        before = read_json(out / "summary.json")["before"]
        figures.append([before[name] for name in ("eval/loss", "eval/windows", "exact_answers")])
    assert all(each == pytest.approx(figures[0], abs=1e-5) for each in figures) and figures[0][1] > 16
    assert read_json(tmp_path / "quantize/summary.json")["verdict"] == "sound"


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"prompt": f"{n}", "completion": f"={n * n}", "text": f"{n}={n * n} " * 9},
        lambda n: {"input_ids": [9, n, 8, n + 1], "labels": [-100, -100, 8, n + 1]},
    ],
    ids=["beside text", "tokenized"],
)
def test_every_command_reads_a_table_in_the_same_way(row, cli, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([row(n) for n in range(100)]))
    words = ("--model tiny-llama --data", tmp_path / "rows.json", "--out")
    losses = []
    for command in ("finetune --steps 1", "shrink -k 1 -t 0 -f 40", "quantize --format q8_0"):
        cli(command, *words, out := tmp_path / command.split()[0])
        losses.append(read_json(out / "summary.json")["before"]["eval/loss"])
    assert losses == pytest.approx(losses[:1] * 3, abs=1e-5)


def test_a_loss_that_multiplies_is_damage_however_small_it_stays(tmp_path):
    losses = iter([0.005, 0.34])
    summary = ft.run.one_shot(
        ft.load("tiny-llama"), lambda bundle, _: bundle, out=tmp_path, evaluate=lambda bundle: {"loss": next(losses)}
    )
    assert summary["verdict"] == "damaged" and "rose from 0.005 to 0.340" in summary["verdict_message"]


@pytest.mark.xdist_group("copier")
@pytest.mark.parametrize("command", TRAINING)
def test_a_run_whose_loss_blew_up_is_no_success(command, copier, refused, tmp_path):
    words = (command, TRAINING[command], "--steps 8 --lr 30 --data", copier / "train.json", "--model", copier / "tuned")
    assert "has diverged" in refused(*words, "--out", tmp_path / "run")
    assert read_json(tmp_path / "run/summary.json")["verdict"] == "diverged"
    assert (tmp_path / "run/report.html").exists() and not (tmp_path / "run/model").exists()
    assert "diverged" in refused("export", tmp_path / "run", "--out", tmp_path / "exported")


def test_a_run_that_overfits_keeps_its_model_and_says_so(cli, corpus, tmp_path):
    (tmp_path / "other.txt").write_text("ZQXJ KVWY " * 50)
    words = ("pretrain --model tiny-llama --steps 40 --lr 1e-2", TEXT, "--data", corpus)
    printed = cli(*words, "--eval-data", tmp_path / "other.txt", "--out", tmp_path / "run").out
    assert rows_of(tmp_path / "run")[-1]["loss"] < 3 and "badly damaged: its loss" in printed.splitlines()[-1]
    assert (tmp_path / "run/model").is_dir()


@pytest.mark.xdist_group("copier")
@pytest.mark.parametrize("flags", ["", "--lora-rank 2", "--chat-template chatml", "--add-tokens zz", "--lr 0"])
def test_a_run_that_learnt_nothing_says_so_and_hands_back_the_source(flags, copier, cli, tmp_path):
    ft.save(tmp_path / "source", replace(ft.load(copier / "tuned"), tokenizer=ft.io.load_tokenizer("bytes"), files={}))
    words = ("finetune --steps 8 --lr 30 --model", tmp_path / "source", "--data", copier / "train.json", flags)
    printed = cli(*words, "--out", tmp_path / "run").out
    card = (tmp_path / "run/model/README.md").read_text()
    assert printed.splitlines()[-1].startswith("Nothing was learnt") and "Nothing was learnt" in card
    assert "    steps: 0\n" in card and not (tmp_path / "run/adapter").exists()
    cli("export", tmp_path / "run", "--out", tmp_path / "exported")
    source = ft.load(tmp_path / "source")
    for result in (ft.load(tmp_path / "run"), ft.load(tmp_path / "exported")):
        assert_same_bits(result.params, source.params)
        assert result.tokenizer.files == source.tokenizer.files


@pytest.mark.parametrize("keep_best", [True, False])
def test_rows_that_chose_the_weights_are_not_called_held_out(keep_best, cli, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": f"{n}", "completion": f"={n}"} for n in range(60)]))
    words = (f"finetune --model tiny-llama --steps 4 --keep-best {keep_best} --data", tmp_path / "rows.json")
    for text in (cli(*words, "--out", tmp_path / "run").out, (tmp_path / "run/model/README.md").read_text()):
        assert ("validation loss" in text, "held-out loss" in text) == (keep_best, not keep_best)


@pytest.mark.parametrize(("flag", "stored"), [("", "float32"), ("--export-dtype bfloat16", "bfloat16")])
def test_training_that_16_bits_would_undo_is_stored_in_32(flag, stored, cli, corpus, tmp_path):
    """The weights are near 0.15, where bfloat16 has steps of 1e-3, and each moves by less than half of that."""
    ft.save(tmp_path / "source", replace(bundle_of("llama"), stored_dtype="bfloat16"))
    words = ("pretrain --steps 4 --lr 2e-5", TEXT, "--data", corpus, "--model", tmp_path / "source", flag)
    cli(*words, "--out", tmp_path / "run")
    summary = read_json(tmp_path / "run/summary.json")
    assert ft.load(tmp_path / "run").stored_dtype == stored and summary["eval/loss"] < summary["before"]["eval/loss"]
    cli("export", tmp_path / "run", "--out", tmp_path / "exported")
    assert_same_bits(ft.load(tmp_path / "exported").params, ft.load(tmp_path / "run").params)
    assert ("loss_as_stored" in summary) == (stored == "bfloat16")
