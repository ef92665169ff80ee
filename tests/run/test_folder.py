"""A run notices all that has changed, a refused command changes nothing, and a finished one keeps little."""

import json
import re
from dataclasses import replace

import pytest
import torch
from filelock import FileLock

import functrain as ft
from helpers import bundle_of, plan_of, read_json, snapshot

TEXT = "--length 16 --batch-size 2 --eval-windows 2"
COMMANDS = {
    "prune-train": f"{TEXT} --steps 4",
    "diagnose": f"{TEXT} --steps 4",
    "pretrain": f"{TEXT} --steps 4",
    "connectome": f"{TEXT} --steps 2 --num-generations 2",
    "shrink": f"{TEXT} -s 25 -k 2 --prune-tokens 64 --steps 2 --calib-size 4",
    "finetune": f"{TEXT} --steps 4 --no-keep-best",
    "compress": f"{TEXT} --calib-size 4",
    "quantize": f"{TEXT} --calib-size 4 --format q4_0",
}
ONE_SHOT = ("compress", "quantize")
SOURCE = ft.models.SIZES["tiny-llama"] | {"intermediate_size": 192}


@pytest.fixture
def words(corpus, tmp_path):
    """The words of a command on the model in `source`, into `run`."""
    ft.save(tmp_path / "source", bundle_of(SOURCE))
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": f"{n}", "completion": f"={n}"} for n in range(60)]))

    def of(command, out="run"):
        data = tmp_path / "rows.json" if command == "finetune" else corpus
        return command, COMMANDS[command], "--model", tmp_path / "source", "--data", data, "--out", tmp_path / out

    return of


@pytest.mark.parametrize("command", COMMANDS)
def test_a_resume_notices_any_change_to_the_weights(command, words, cli, refused, tmp_path):
    cli(*words(command), "--stop-at 1")
    before, source = snapshot(tmp_path / "run"), bundle_of(SOURCE)
    one_entry = ft.tree.map(torch.clone, source.params)
    one_entry["blocks.1.up.weight"][-1, -1] *= 1.001
    for params in (ft.tree.scale(2.0, source.params), one_entry):
        ft.save(tmp_path / "source", replace(source, params=params), overwrite=True)
        assert "model changed since it began" in refused(*words(command))
    assert snapshot(tmp_path / "run") == before


def test_fit_and_passes_notice_doubled_weights(tmp_path):
    step, source = ft.make_step(lambda x, batch, key: (x @ x, 1), ft.optim.sgd(0.1)), ft.data.from_batches([{}])
    ft.fit(step, step.init(torch.ones(3)), source, steps=2, out=tmp_path / "run", stop_at=1, report=False)
    with pytest.raises(ft.InputError, match="starting model changed"):
        ft.fit(step, step.init(2 * torch.ones(3)), source, steps=2, out=tmp_path / "run")
    base = bundle_of("llama")
    ft.passes.run(base, [], [], folder=tmp_path / "blocks")
    with pytest.raises(ft.InputError, match="other weights"):
        ft.passes.run(replace(base, params=ft.tree.scale(2.0, base.params)), [], [], folder=tmp_path / "blocks")


@pytest.mark.parametrize("command", ONE_SHOT)
@pytest.mark.parametrize("damage", [lambda x: x[:-2000] + bytes(2000), lambda x: x[:100]], ids=["zeroed", "cut"])
def test_a_damaged_block_is_made_again(command, damage, words, cli, tmp_path):
    cli(*words(command, "whole"))
    cli(*words(command), "--stop-at 1")
    block = tmp_path / "run/checkpoints/blocks/block-0000.safetensors"
    block.write_bytes(damage(block.read_bytes()))
    assert "made again" in cli(*words(command)).err
    model = "model.gguf" if command == "quantize" else "model/model.safetensors"
    assert (tmp_path / "run" / model).read_bytes() == (tmp_path / "whole" / model).read_bytes()


def test_a_finished_run_whose_file_was_damaged_makes_it_again(words, cli, tmp_path):
    cli(*words("quantize"))
    whole = (tmp_path / "run/model.gguf").read_bytes()
    (tmp_path / "run/model.gguf").write_bytes(whole[:-3000] + bytes(3000))
    assert "made again" in cli(*words("quantize")).err and (tmp_path / "run/model.gguf").read_bytes() == whole


@pytest.mark.parametrize("command", COMMANDS)
def test_a_second_command_writes_nothing_into_a_folder_that_is_held(command, words, refused, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/self.jsonl").write_text("the first command's text")
    with FileLock(tmp_path / "run/.lock"):
        before = snapshot(tmp_path / "run")
        assert "Another process" in refused(*words(command), "--mix self")
        assert snapshot(tmp_path / "run") == before


def test_a_refused_command_leaves_no_text_that_the_model_wrote(words, refused, tmp_path):
    assert "nowhere.txt" in refused(*words("quantize"), "--data self --eval-data nowhere.txt")
    assert not (tmp_path / "run").exists()


def test_text_that_was_sampled_before_a_kill_is_not_sampled_again(words, cli, tmp_path, monkeypatch):
    def kill(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ft.data, "prepare", kill)
        assert "Sampling" in cli(*words("quantize"), "--data self", status=130).err
    assert "Sampling" not in cli(*words("quantize"), "--data self").err


@pytest.mark.parametrize("typed", ["", "--lr 0.001"])
def test_an_option_that_was_edited_in_a_runs_own_config_is_refused(typed, words, cli, refused, tmp_path):
    cli(*words("finetune"), typed)
    config = read_json(file := tmp_path / "run/config.json")
    file.write_text(json.dumps(config | {"options": config["options"] | {"lr": 0.002}}))
    before = snapshot(tmp_path / "run")
    assert "lr was edited" in refused("finetune --config", tmp_path / "run")
    assert snapshot(tmp_path / "run") == before
    variant = cli("finetune --dry-run --config", tmp_path / "run", "--out", tmp_path / "variant")
    assert plan_of(variant.out)[1]["lr"] == 0.002


@pytest.mark.parametrize("command", COMMANDS)
def test_a_finished_run_keeps_what_it_needs_and_shows_its_last_phases(command, words, cli, tmp_path):
    printed = cli(*words(command))
    kept = sorted(folder.name for folder in tmp_path.glob("run/checkpoints/*") if not folder.name.endswith("best"))
    if command in ONE_SHOT:
        assert not (tmp_path / "run/checkpoints").exists() and "Checkpoint" not in printed.out
    else:
        size = sum(map(len, snapshot(tmp_path / "run/checkpoints").values()))
        assert len(kept) == 1 and f"checkpoints, {size / 1e6:.1f} MB" in printed.out
    assert re.search(r"(?s)left\n(?!.* left\n).*Writing model.*Writing the report", printed.err)
    model = {file: content for file, content in snapshot(tmp_path / "run").items() if "model" in file.parts[-2:]}
    cli(*words(command))
    assert model.items() <= snapshot(tmp_path / "run").items()


def test_a_finished_run_that_goes_on_still_knows_its_best_weights(tmp_path):
    step = ft.make_step(lambda x, batch, key: (-x.sum(), 1), ft.optim.sgdm(1.0, beta=0.0))
    for steps in (3, 6):
        result = ft.fit(
            step,
            step.init(torch.zeros(1)),
            ft.data.from_batches([{}]),
            steps=steps,
            out=tmp_path,
            keep_best=True,
            evaluate=lambda state: {"loss": float((state.params - 3).abs())},
            report=False,
        )
        assert float(result.state.params) == 3 and (tmp_path / "checkpoints/best").exists() == (steps == 6)


def test_a_source_with_no_cursor_is_moved_past_what_was_trained_on(tmp_path):
    step = ft.make_step(lambda x, batch, key: ((x - batch).square().sum(), 1), ft.optim.sgd(0.1))

    def fit(out, stop_at=None):
        numbers = iter(torch.arange(20.0))
        how = {"steps": 6, "out": tmp_path / out, "stop_at": stop_at, "report": False}
        return ft.fit(step, step.init(torch.zeros(1)), lambda cursor: (next(numbers), None), **how).state.params

    fit("stopped", stop_at=3)
    assert fit("stopped") == fit("whole")


def test_a_slow_phase_says_that_it_is_still_at_work(capsys, monkeypatch):
    monkeypatch.setattr("functrain.progress._HEARTBEAT_SECONDS", 0.001)
    printed = ""
    with ft.progress.phase("Saving", routine=True):
        for _ in range(10**7):
            if "so far" in (printed := printed + capsys.readouterr().err):
                break
    assert printed.startswith("Saving  0:00:0")


@pytest.mark.parametrize("flag", ["--lr", "--weight-decay", "--clip"])
def test_a_number_beyond_any_run_is_refused(flag, words, refused):
    assert f"{flag} is 1e+308" in refused(*words("finetune"), flag, "1e308")


def test_a_report_draws_any_number(tmp_path):
    rows = [{"step": step, "loss": 1.0, "lr": lr} for step, lr in enumerate([-1.7e308, 1.7e308, 1e308], 1)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "<figcaption>lr<" in ft.run.report(tmp_path).read_text()


@pytest.mark.parametrize(("preset", "sparsity"), [("", "-"), ("--preset published", "2:4 by sparsegpt")])
def test_compress_does_only_what_was_named(preset, sparsity, cli):
    planned = cli("compress", preset, "--model tiny-llama --length 16 --quant-cfg INT4_AWQ_CFG --dry-run")
    assert plan_of(planned.out)[0][0]["sparsity"] == sparsity
