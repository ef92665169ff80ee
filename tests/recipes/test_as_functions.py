"""A recipe that is called as a function does what its command does."""

from datetime import date

import pytest
from filelock import FileLock

import functrain as ft
from functrain_recipes import finetune, quantize, shrink
from helpers import assert_same_bits, read_json


def tuning(corpus, out, **more):
    return finetune.Options(model="tiny-llama", data=str(corpus), out=str(out), steps=2, length=32, **more)


def test_three_recipes_chain(corpus, tmp_path):
    tuned, cut, small = (str(tmp_path / name) for name in ("tuned", "cut", "small"))
    shared = {"data": str(corpus), "length": 32, "eval_windows": 4, "calib_size": 4}
    first = finetune.main(tuning(corpus, tuned))
    second = shrink.main(shrink.Options(model=tuned, out=cut, target_mlp_dim=32, prune_shots=1, steps=2, **shared))
    third = quantize.main(quantize.Options(model=cut, out=small, format="q8_0", **shared))

    assert first.summary["parameters"] > second.summary["parameters"] == third["before"]["parameters"]
    assert third["finished"] and third["bytes"] < second.summary["bytes"]
    assert (tmp_path / "small/model.gguf").is_file()


def test_a_call_and_a_command_make_the_same_run(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(ft.io, "commit_of", lambda name, revision: "pinned")
    monkeypatch.setattr("functrain.io._load.refuse_revision", lambda name, revision: None)
    started = date.today().isoformat()
    finetune.main(tuning(corpus, tmp_path / "called"))
    cli("finetune --model tiny-llama --steps 2 --length 32 --data", corpus, "--out", tmp_path / "typed")

    called, typed = (read_json(tmp_path / name / "config.json")["options"] for name in ("called", "typed"))
    assert called["commit"] == "pinned" and called["date"] >= started
    assert called | {"out": "", "date": ""} == typed | {"out": "", "date": ""}
    assert_same_bits(ft.load(tmp_path / "called").params, ft.load(tmp_path / "typed").params)


def test_a_call_locks_its_folder_before_it_loads(corpus, tmp_path):
    with FileLock(tmp_path / "run/.lock"), pytest.raises(ft.InputError, match="Another process"):
        finetune.main(tuning(corpus, tmp_path / "run", tokenizer="./nowhere"))


def test_a_call_checks_its_values(corpus, tmp_path):
    with pytest.raises(ft.InputError, match="--batch-size is 0"):
        finetune.main(tuning(corpus, tmp_path / "run", batch_size=0))
