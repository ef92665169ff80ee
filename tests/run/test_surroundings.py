"""A run among things that change: its source, its config, its folder and its terminal."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import functrain as ft
from functrain_recipes.cli import _command
from helpers import assert_same_bits, bundle_of, read_json, rows_of

QUICK = "pretrain --model tiny-llama --length 16 --batch-size 2 --eval-windows 2"


def edited(file, change):
    file.write_text(json.dumps(change(read_json(file))))


def test_a_resume_notices_that_the_sources_config_changed(cli, refused, corpus, tmp_path):
    ft.save(tmp_path / "m", bundle_of("llama"))
    words = (QUICK, "--steps 4 --model", tmp_path / "m", "--data", corpus, "--out", tmp_path / "run")
    cli(*words, "--stop-at 2")
    edited(tmp_path / "m/config.json", lambda config: config | {"rope_theta": 50.0})
    assert "model's config changed" in refused(*words)


@pytest.mark.parametrize("pattern", ["d", "d/**/*.*", "d/*"])
def test_a_run_inside_its_own_data_resumes(pattern, cli, corpus, tmp_path):
    (tmp_path / "d").mkdir()
    shutil.copy(corpus, tmp_path / "d")
    words = (QUICK, "--steps 4 --data", tmp_path / pattern, "--out")
    cli(*words, tmp_path / "whole")
    cli(*words, tmp_path / "d/run", "--stop-at 2")
    cli(*words, tmp_path / "d/run")
    assert_same_bits(ft.load(tmp_path / "d/run").params, ft.load(tmp_path / "whole").params)


def test_an_edited_config_is_used_or_refused_by_name(cli, refused, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    cli(QUICK, "--steps 1 --warmup 0 --schedule constant --data", corpus, "--out=~/first")
    assert "lr" in read_json(tmp_path / "first/config.json")["derived"]

    def variant(**options):
        shutil.copy(tmp_path / "first/config.json", file := tmp_path / "a.json")
        edited(file, lambda config: config | {"options": config["options"] | options})
        return "pretrain --config=~/a.json --out=~/second"

    for name, value in {
        "shuffle": "false",
        "steps": "3",
        "schedule": "wavy",
        "probes": "sharpness",
        "lr": True,
    }.items():
        assert f"has {name} = " in refused(variant(**{name: value}))
    cli(variant(lr=0.05))
    assert rows_of(tmp_path / "second")[0]["lr"] == 0.05 and not (tmp_path / "~").exists()


@pytest.mark.parametrize("lr", [1e6, 1e12])
def test_a_run_that_diverged_is_no_success(lr, refused, corpus, tmp_path):
    assert "diverged" in refused(QUICK, f"--steps 10 --lr {lr} --data", corpus, "--out", tmp_path)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("how", ["hang up", "close the pipe"])
def test_losing_the_terminal_saves_the_run(how, corpus, tmp_path):
    words = [*QUICK.split(), "--steps", "400", "--data", corpus, "--out", tmp_path]
    run = subprocess.Popen([sys.executable, "-m", "functrain_recipes", *words], stderr=subprocess.PIPE)
    while b"step " not in (line := run.stderr.readline()):
        assert line
    run.send_signal(signal.SIGHUP) if how == "hang up" else run.stderr.close()
    assert run.wait(100) == -signal.SIGHUP
    assert 40 <= ft.load_checkpoint(tmp_path).state.step < 400


def test_help_into_a_closed_pipe_ends_quietly():
    run = subprocess.Popen([sys.executable, "-m", "functrain_recipes", "eval", "--help"], stdout=-1, stderr=-1)
    run.stdout.close()
    assert run.stderr.read() == b"" and run.wait() in (0, -signal.SIGHUP)


@pytest.mark.parametrize(
    "words", ["eval --windows 100000000000000000000", "finetune --epochs 1e308", "generate --prompt a\udcffb"]
)
def test_no_value_gives_a_traceback(words, refused):
    assert words.split()[1] in refused(words, "--model tiny-llama")


def test_no_card_shows_a_local_path(cli, corpus, tmp_path):
    (tmp_path / "own.py").write_text("import functrain as ft\nmine = ft.probes.probe(lambda view: {})\n")
    cli(QUICK, "--steps 1 --data", corpus, f"--probes cosines,{tmp_path}/own.py:mine --out", tmp_path / "run")
    card = (tmp_path / "run/model/README.md").read_text()
    assert "own.py" not in card and tmp_path.name not in card and corpus.parent.name + "/" not in card


def test_a_resume_notices_the_config_of_a_teacher_and_of_a_later_layer(cli, refused, corpus, tmp_path):
    for name in ("teacher", "model"):
        ft.save(
            tmp_path / name, ft.load(ft.models.SIZES["tiny-smollm3"] | {"no_rope_layers": [1, 0]}, tokenizer="bytes")
        )
    words = (
        f"pretrain --model {tmp_path}/model --teacher {tmp_path}/teacher --steps 4 --length 16 --batch-size 2",
        f"--data {corpus} --out {tmp_path}/run",
    )
    cli(*words, "--stop-at 2")
    for name, said in (("teacher", "teacher's config changed"), ("model", "changed")):
        before = (file := tmp_path / name / "config.json").read_text()
        file.write_text(json.dumps(json.loads(before) | {"no_rope_layers": [1, 1]}))
        assert said in refused(*words)
        file.write_text(before)


def test_each_of_two_filters_counts():
    assert _command("eval").parse(["--model", "m", "--where", "a=1", "--where", "b=2"]).where == ("a=1", "b=2")


def test_repeated_probes_and_tokens_all_count():
    options = _command("finetune").parse("--add-tokens a --probes cosines --add-tokens b --probes by_layer".split())  # noqa: SIM905
    assert (options.add_tokens, options.probes) == (("a", "b"), ("cosines", "by_layer"))
