"""Kills, full disks, damaged checkpoints, moved folders, longer runs and too little memory."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_resume import fit

import functrain as ft
from functrain_recipes import connectome, finetune, prune_train, shrink
from helpers import REFERENCE, assert_same_bits, read_json, rows_of, snapshot, untimed

PRUNE = "prune-train --model tiny-llama --length 16 --eval-windows 2"
CASES = int(os.environ.get("FUZZ_CASES", 300))


def test_a_sample_of_kills_changes_no_bit(tmp_path):
    done = subprocess.run([sys.executable, Path(__file__).parents[1] / "kills.py", tmp_path, "20"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    assert len(json.loads(done.stdout.splitlines()[-1])) >= 5


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("room", [0, 40_000])
def test_a_full_disk_keeps_the_last_checkpoint(room, small_disk, cli, refused, corpus, tmp_path):
    """No room even for the config, and room for a part of a state."""
    command = (PRUNE, "--steps 6 --save-every 2 --keep 1 --data", corpus, "--out")
    cli(*command, small_disk / "run", "--stop-at 2")
    saved = snapshot(small_disk / "run/checkpoints")
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
    assert "No space left on device. What was saved before is whole" in refused(*command, small_disk / "run")
    assert snapshot(small_disk / "run/checkpoints") == saved
    (small_disk / "filler").unlink()
    assert "from step 2" in cli(*command, small_disk / "run").err
    cli(*command, tmp_path / "whole")
    assert untimed(rows_of(small_disk / "run")) == untimed(rows_of(tmp_path / "whole"))
    assert_same_bits(ft.load(small_disk / "run").params, ft.load(tmp_path / "whole").params)


@pytest.mark.parametrize("file", ["state.safetensors", "manifest.json"])
def test_an_altered_checkpoint_is_passed_over(file, tmp_path, caplog):
    fit(tmp_path / "run", stop_at=8)
    path = tmp_path / "run/checkpoints/step-000008" / file
    content = path.read_bytes()
    path.write_bytes(content.replace(b'"batches": 8', b'"batches": 9') if "json" in file else content[:-1] + b"\x01")
    assert path.read_bytes() != content
    assert_same_bits(fit(tmp_path / "run").state, fit(tmp_path / "whole").state)
    assert "step-000008 is damaged" in caplog.text


def test_fuzzed_manifests_give_the_saved_state_or_a_message(tmp_path):
    expected, rng, refusals = fit(tmp_path, steps=1).state, random.Random(0), 0
    file = tmp_path / "checkpoints/step-000001/manifest.json"
    whole = file.read_bytes()
    pieces = [b"", b" ", b"0", b"9", b'"', b"[", b"}", b"null", b"\xff", b"1e999", b"NaN", b"\\ud800", b"[" * 2000]
    for _ in range(CASES):
        start = rng.randrange(rng.choice([40, len(whole)]))
        file.write_bytes(whole[:start] + rng.choice(pieces) + whole[start + rng.choice([0, 1, 1, 9, 10**6]) :])
        try:
            assert_same_bits(ft.load_checkpoint(file.parent).state, expected)
        except ft.InputError:
            refusals += 1
    assert 0 < refusals < CASES


def test_fuzzed_spellings_give_options_or_a_message(capsys):
    rng, parsed = random.Random(0), 0
    values = [
        "",
        "-1",
        "0",
        "3",
        "0.5",
        "1e999",
        "nan",
        "inf",
        "True",
        "false",
        "None",
        "epoch",
        "²",
        "-",
        "--",
        "a b",
        "5%",
    ]
    special = {
        prune_train: "--accumulations --micro-batch-size --batch-size --preset --ranks",
        connectome: "--run-name --push_to_hf --debug --backend --lr --preset --out",
        shrink: "-s -t -a -m -x -k --sparsity --ft-tokens --mode",
        finetune: "--report_to --fsdp --optim --bf16 --per_device_train_batch_size --gradient_accumulation_steps "
        "--ranks --eval_strategy --save_strategy --resume_from_checkpoint --warmup_ratio",
    }
    for _ in range(CASES):
        recipe = rng.choice(list(special))
        words = []
        for _ in range(rng.randint(1, 3)):
            flag, value = (
                rng.choice(rng.choice([special[recipe].split(), list(recipe.COMMAND.aliases)])),
                rng.choice(values),
            )
            words += rng.choice([[flag, value], [flag, value], [f"{flag}={value}"], [flag]])
        try:
            parsed += isinstance(recipe.COMMAND.parse(words), recipe.Options)
        except ft.InputError:
            continue
        except SystemExit as stop:  # tyro has printed its own message
            assert stop.code == 2 and "For full helptext" in capsys.readouterr().err, words
        except BaseException as error:
            raise AssertionError(words) from error
    assert 0 < parsed < CASES


def test_a_run_and_its_inputs_may_move(cli, refused, corpus, tmp_path):
    (tmp_path / "old").mkdir()
    ft.save(tmp_path / "old/model", ft.load("tiny-llama"))
    shutil.copy(corpus, tmp_path / "old/text.txt")

    def inputs(place):
        return "--model", tmp_path / place / "model", "--data", tmp_path / place / "text.txt"

    cli(PRUNE, "--steps 4", *inputs("old"), "--out", tmp_path / "whole")
    cli(PRUNE, "--steps 4 --stop-at 2", *inputs("old"), "--out", tmp_path / "old/run")
    (tmp_path / "old").rename(tmp_path / "new")
    cli("export", tmp_path / "new/run", "--out", tmp_path / "exported")
    cli("report", tmp_path / "new/run")
    again = ("prune-train --config", tmp_path / "new/run", *inputs("new"))
    (tmp_path / "other.txt").write_text(corpus.read_text()[9:])
    assert "the data changed" in refused(*again, "--data", tmp_path / "other.txt")
    assert "from step 2" in cli(*again).err and not (tmp_path / "old").exists()
    assert str(tmp_path) not in (tmp_path / "new/run/model/README.md").read_text()
    assert_same_bits(ft.load(tmp_path / "new/run").params, ft.load(tmp_path / "whole").params)


def test_more_steps_keep_the_warm_up_and_the_cuts(cli, refused, corpus, tmp_path):
    command = (PRUNE, "--schedule hold --data", corpus, "--out")
    cli(*command, tmp_path / "short", "--steps 20")
    cli(*command, tmp_path / "long", "--steps 20 --stop-at 1")
    cli(*command, tmp_path / "long", "--steps 40 --stop-at 5 --log-every 1")
    assert "from step 5" in cli(*command, tmp_path / "long", "--steps 44").err
    short, long = (ft.load_metrics(tmp_path / name) for name in ("short", "long"))
    assert long["step"].tolist() == list(range(1, 45))
    assert all((long[name][:16] == short[name][:16]).all() for name in ("lr", "loss", "neuron_sparsity"))
    assert long["lr"][30] == long["lr"][2] > long["lr"][-1]
    assert "from step 20" in cli(*command, tmp_path / "short", "--steps 22").err
    assert "steps: 22" in (tmp_path / "short/model/README.md").read_text()
    assert "steps is 44 there and 30 here" in refused(*command, tmp_path / "long", "--steps 30")


def test_more_epochs_go_on(cli, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"instruction": "Say it", "output": str(n)} for n in range(21)]))
    command = (
        "finetune --model mini-llama --batch-size 10 --warmup-ratio 0.5 --data",
        tmp_path / "a.json",
        "--out",
        tmp_path / "run",
    )
    cli(*command, "--epochs 1")
    assert "from step 2" in cli(*command, "--epochs 2").err
    assert len(rows_of(tmp_path / "run")) == 4 and read_json(tmp_path / "run/config.json")["options"]["warmup"] == 1


def test_a_failing_logger_does_not_end_the_run(tmp_path, caplog):
    class Broken:
        def open(self, out, options, step): ...
        def close(self): ...

        def write(self, row):
            raise ConnectionError("the service is down")

    assert fit(tmp_path, steps=3, loggers=[Broken()]).finished and len(rows_of(tmp_path)) == 3
    assert caplog.text.count("the service is down") == 1


def test_running_out_of_memory_names_what_helps(corpus, tmp_path):
    (tmp_path / "wide.json").write_text(json.dumps(ft.models.SIZES["tiny-llama"] | {"intermediate_size": 100_000}))
    capped = "import resource as r, sys; r.setrlimit(r.RLIMIT_DATA, (2**31, 2**31)); import functrain_recipes.__main__"
    flags = [
        "--model",
        tmp_path / "wide.json",
        "--data",
        "builtin:python",
        "--batch-size",
        "50",
        "--eval-windows",
        "1",
    ]
    command = [sys.executable, "-c", capped, "pretrain", *flags, "--device", "cpu", "--out", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert "This run needs at least" in done.stderr
    assert "Out of memory. What helps: a lower --micro-batch-size, --remat," in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/config.json", "prune-train --config run"),
        ("run/config.json", "report run"),
        ("run/checkpoints/step-000002/manifest.json", "export run --out new"),
        ("model/functrain.json", "generate --model model"),
    ],
)
def test_a_newer_format_is_refused_by_name(file, command, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(REFERENCE / "format-1", tmp_path / "copy"))
    Path(file).write_text(json.dumps(read_json(file) | {"format": 4}))
    newest = 3 if file.endswith("manifest.json") else 2
    assert f"{file} has format 4, and this functrain reads up to {newest}" in refused(command)


@pytest.mark.parametrize(
    "change", [{"widths": {"mlp.0": 10**10}}, {"widths": None}, {"frozen": [[]]}, {"quantization": {"name": 3}}]
)
def test_a_damaged_side_file_is_named(change, tmp_path):
    ft.save(tmp_path, ft.load("tiny-llama"))
    (tmp_path / "functrain.json").write_text(json.dumps(read_json(tmp_path / "functrain.json") | change))
    with pytest.raises(ft.InputError, match=r"functrain\.json is damaged"):
        ft.load(tmp_path)


def test_a_saved_config_runs_no_code(refused, tmp_path):
    (tmp_path / "p.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    saved = {"format": 1, "command": "diagnose", "options": {"probes": [f"{tmp_path}/p.py:x"]}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert "names code to run" in refused("diagnose --dry-run --config", tmp_path, "--out", tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_names_and_samples_stay_text_in_the_terminal_and_the_card(cli, refused, corpus, tmp_path):
    markup = "[bold]\x1b]0;title\x07```\n<script>\n<!-- functrain: end -->\n# x"
    data = shutil.copy(corpus, tmp_path / f"{markup}.txt")
    shown = cli(PRUNE, "--steps 2 --data", data, "--out", tmp_path / markup)
    shown = shown.out + shown.err + cli("generate --model tiny-llama --max-new-tokens 1 --prompt", Path(markup)).out
    shown += cli("report", tmp_path / "[bold]\x1b]0;title\x07", status=2).err
    assert shown.count("[bold]\\x1b]0;title\\x07") == 6 and "\x1b" not in shown and "\x07" not in shown
    cli(
        PRUNE,
        "--steps 2 --neuron-sparsity 0.1 --data",
        corpus,
        "--model",
        tmp_path / markup,
        "--out",
        tmp_path / "next",
    )

    from markdown_it import MarkdownIt

    page = MarkdownIt().render((tmp_path / "next/model/README.md").read_text())
    assert "script" not in page
    assert page.count("<h2>functrain prune-train</h2>") == 2 and page.count("<h1>") == 1


def test_the_sources_of_a_mixture_may_move_but_not_change_their_weights(cli, refused, corpus, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/a.txt").write_text(corpus.read_text())
    (tmp_path / "old/b.txt").write_text(corpus.read_text().upper())

    def command(place, weight):
        sources = f"{tmp_path}/{place}/a.txt:0.8 {tmp_path}/{place}/b.txt:{weight}"
        return PRUNE, "--steps 4 --data", sources, "--out", tmp_path / "run"

    cli(*command("old", 0.2), "--stop-at 2")
    (tmp_path / "old").rename(tmp_path / "new")
    assert "the data changed" in refused(*command("new", 0.5))
    assert "from step 2" in cli(*command("new", 0.2)).err
