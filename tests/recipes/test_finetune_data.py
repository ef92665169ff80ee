"""The data that `finetune` takes, and the length that commands choose for records."""

import json

import pytest
import torch

import functrain as ft
from helpers import CONFIGS, assert_same_bits, bundle_of, plan_of, read_json, stock


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    ft.save(folder, bundle_of(CONFIGS["llama"] | {"max_position_embeddings": 1024}))
    return folder


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def answers_of(length, count=40):
    return [{"prompt": f"{n:02}", "completion": "x" * length} for n in range(count)]


def loss_on(folder, rows):
    """transformers' mean loss over the labels of these rows."""
    module, losses, counts = stock(folder), [], []
    for row in rows:
        ids, labels = (torch.tensor([row[name]]) for name in ("input_ids", "labels"))
        counts.append(int((labels[:, 1:] >= 0).sum()))
        losses.append(module(ids, labels=labels).loss.item() * counts[-1])
    return sum(losses) / sum(counts)


@pytest.mark.parametrize("lora", ["", "--lora-rank 4"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_text_is_trained_on(name, lora, model, cli, tmp_path):
    lines = [f"Line {n} of the text says that {n} and one make {n + 1}.\n" for n in range(80)]
    (tmp_path / "a.txt").write_text("".join(lines))
    write_rows(tmp_path / "a.jsonl", [{"text": line, "prompt": "Write a line."} for line in lines])
    words = f"finetune --model {model} --data {tmp_path / name} --length 32 --epochs 1 --lr 0.01 {lora}"
    planned = plan_of(cli(words, "--dry-run").out)[1]["steps"]
    cli(words, "--out", tmp_path / "run")
    assert read_json(tmp_path / "run/summary.json")["steps"] == planned > 10
    ids = list(b"Line 99 of the text says that")
    fresh = [{"input_ids": ids, "labels": ids}]
    assert loss_on(tmp_path / "run/model", fresh) < loss_on(model, fresh) - 0.3
    assert (tmp_path / "run/adapter").exists() == bool(lora)


@pytest.mark.parametrize("lora", ["", "--lora-rank 4"])
def test_tokenized_records_are_trained_on_whole_and_as_they_are_labelled(lora, model, cli, tmp_path):
    rows = [{"input_ids": [n] * 60 * n + [7, 8, 0], "labels": [-100] * 60 * n + [7, 8, 0]} for n in range(1, 11)]
    data = (
        f"--data {write_rows(tmp_path / 'a.jsonl', rows[:8])} --eval-data {write_rows(tmp_path / 'b.jsonl', rows[8:])}"
    )
    cli(f"finetune --model {model} {data} --steps 4 --batch-size 2 --lr 0.01 {lora} --out {tmp_path}/run")
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["before"]["eval/loss"] == pytest.approx(loss_on(model, rows[8:]), rel=1e-4)
    assert loss_on(tmp_path / "run/model", rows[8:]) < summary["before"]["eval/loss"]


def test_the_length_fits_the_records_also_when_the_run_resumes(model, cli, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [row | {"text": "A column of text."} for row in answers_of(600)])
    words = f"finetune --model {model} --data {data} --steps 2 --batch-size 1 --no-keep-best"
    cli(words, "--out", tmp_path / "whole")
    for more in ("--stop-at 1", ""):
        cli(words, more, "--out", tmp_path / "parts")
    assert_same_bits(*(ft.load(tmp_path / name).params for name in ("whole", "parts")))
    assert read_json(tmp_path / "parts/config.json")["options"]["length"] == 603
    assert read_json(tmp_path / "parts/summary.json")["truncated_records"] == 0


COMMANDS = ["finetune", "pretrain", "prune-train", "compress --pattern 2:4", "quantize", "shrink -f 32"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_plans_a_length_that_fits_the_records(command, model, cli, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", answers_of(600))
    plan = cli(command, f"--model {model} --data {data} --dry-run --out {tmp_path}/run").out
    assert plan_of(plan)[1]["length"] == 603


def test_a_record_that_does_not_fit_is_named_once(model, cli, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", answers_of(3) + answers_of(1100, count=1))
    assert cli(f"eval --model {model} --data {data} --no-rouge").err.count("a.jsonl, line 41") == 1


def test_eval_scores_every_token_of_long_answers(model, cli, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", answers_of(600, count=2))
    assert json.loads(cli(f"eval --model {model} --data {data} --no-rouge").out)["tokens"] == 2 * 601


@pytest.mark.parametrize("command", [*COMMANDS, "eval", "compare"])
def test_every_command_refuses_records_of_which_many_do_not_fit(command, model, refused, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", answers_of(1100, count=5) + answers_of(3))
    models = f"{model} {model}" if command == "compare" else f"--model {model}"
    out = "" if command in ("eval", "compare") else f"--out {tmp_path}/run"
    assert "5 of 45 records do not fit in the model's 1,024 positions" in refused(command, models, "--data", data, out)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("row", [{"prompt": "a", "chosen": "b", "rejected": "c"}, {"chosen": "b", "rejected": "c"}])
def test_preference_pairs_are_refused_as_what_they_are(row, model, refused, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [row])
    assert "preference tuning is not offered" in refused("finetune --model", model, "--data", data, "--dry-run")


def test_a_stream_needs_steps(model, corpus, refused):
    assert "Give --steps" in refused("finetune --model", model, "--data", corpus, "--streaming --dry-run")
