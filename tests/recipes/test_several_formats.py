"""`quantize` with several formats or sizes."""

import json
from dataclasses import replace

import pytest

import functrain as ft
import wrapped_families
from functrain_recipes import quantize
from functrain_recipes.options import targets
from helpers import CONFIGS, bundle_of, read_json

QUICK = "--length 32 --calib-size 8 --eval-windows 2"
# A GGUF file pads this MLP and a folder in w8a16 does not, so they need originals of their own.
ODD = CONFIGS["llama"] | {"intermediate_size": 40, "max_position_embeddings": 256}
FORMATS = {"q4_0": "base-q4_0.gguf", "Q5_K_M": "base-Q5_K_M.gguf", "w8a16": "base-w8a16"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "base"
    ft.save(folder, replace(bundle_of(ODD), files={"LICENSE": b"Terms"}))
    return folder


def options(model, out, **more):
    return quantize.Options(model=str(model), out=str(out), length=32, calib_size=8, eval_windows=2, **more)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("several") / "run"
    quantize.main(options(model, out, format=tuple(FORMATS)))
    return out


def contents(path):
    """Return the bytes of a model's files, without its card, which lists the run's options."""
    if path.is_file():
        return path.read_bytes()
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != "README.md"}


def only_model(run):
    return run / "model" if (run / "model").exists() else run / "model.gguf"


@pytest.mark.parametrize("format", FORMATS)
def test_each_file_and_its_figures_are_those_of_a_run_of_its_own(format, model, run, tmp_path):
    alone = quantize.main(options(model, tmp_path, format=format))
    assert contents(run / FORMATS[format]) == contents(only_model(tmp_path))
    figures = read_json(run / "summary.json")["files"][f"base-{format}"]
    for name in ("bytes", "kl", "general_kl", "eval/loss", "verdict", "checksum"):
        assert figures[name] == alone[name]
    assert read_json(tmp_path / "config.json")["options"]["format"] == format


def test_the_run_has_a_card_a_report_and_a_modelfile_for_each_gguf(run):
    card, report = (run / "README.md").read_text(), (run / "report.html").read_text()
    for figures in read_json(run / "summary.json")["files"].values():
        (row,) = [line for line in card.splitlines() if f"`{figures['file']}`" in line]
        assert f"{figures['kl']:.4f}" in row and figures["verdict"] in row and figures["file"] in report
    assert str(run.parent) not in card and report.count("Size against KL</figcaption>") == 1
    assert sorted(file.name for file in run.glob("*Modelfile")) == ["base-Q5_K_M.Modelfile", "base-q4_0.Modelfile"]
    assert (run / "base-q4_0.Modelfile").read_text().startswith("FROM ./base-q4_0.gguf")
    assert not (run / "checkpoints").exists()


def test_a_file_is_loaded_by_its_name_and_the_run_lists_the_names(cli, refused, model, run, tmp_path):
    assert ft.load(run / "base-q4_0.gguf").files["LICENSE"] == b"Terms"
    for words in (("compare", model, run), ("export", run, "--out", tmp_path / "x"), ("eval --data self --model", run)):
        message = refused(*words)
        assert "Name one of them" in message and all(str(run / name) in message for name in FORMATS.values())
    rows = json.loads(cli("compare", model, run / "base-w8a16", "--length 32 --windows 2").out)
    assert rows[1]["bytes"] == read_json(run / "summary.json")["files"]["base-w8a16"]["bytes"]


def test_a_stopped_run_resumes_and_makes_again_only_a_file_that_has_changed(cli, model, run, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain_recipes.options.model.LEAST_PAGED", 0)
    command = ("quantize --model", model, QUICK, "--format q4_0 Q5_K_M --format w8a16 --out", tmp_path)
    assert "between two blocks" in cli(*command, "--stop-at 1").out
    table = cli(*command).out.splitlines()
    assert [line.split()[0] for line in table[1:5]] == ["original", *FORMATS.values()]
    (tmp_path / "base-Q5_K_M.gguf").write_bytes(b"damaged")
    log = cli("quantize --config", tmp_path).err
    assert "Quantizing base-Q5_K_M" in log and log.count("Quantizing") == 1
    assert "has finished already" in cli(*command).err
    for name in FORMATS.values():  # A paged model's folder has the same tensors in another order.
        assert ft.tree.checksum(ft.load(tmp_path / name).params) == ft.tree.checksum(ft.load(run / name).params)


def test_several_sizes_are_planned_and_met(cli, model, tmp_path):
    command = ("quantize --model", model, QUICK, "--out")
    plan = cli(*command, tmp_path / "run", "--max-size 30KB 35% --dry-run").out
    assert "base-30KB.gguf" in plan and "base-35pct.gguf" in plan and not list(tmp_path.iterdir())
    cli(*command, tmp_path / "run", "--max-size 30KB 35%")
    cli(*command, tmp_path / "alone", "--max-size 35%")
    assert contents(tmp_path / "run/base-35pct.gguf") == contents(tmp_path / "alone/model.gguf")
    assert 29_000 < (tmp_path / "run/base-30KB.gguf").stat().st_size <= 30_000


def test_a_format_that_cannot_be_stored_loses_no_other_file(cli, model, tmp_path):
    base = ft.load(model)
    base.params["blocks.0.v.weight"] *= 1e9  # F16 cannot hold the scales of such a matrix.
    base.params["blocks.0.o.weight"] /= 1e9
    ft.save(tmp_path / "huge", base)
    command = ("quantize --model", tmp_path / "huge", QUICK, "--format q8_0 w8a16 --out", out := tmp_path / "run")
    for _ in range(2):
        ending = cli(*command, status=2)
        assert "huge-q8_0 could not be made" in ending.err and "huge-w8a16" in ending.out
    assert "Quantizing huge-w8a16" not in ending.err
    summary = read_json(out / "summary.json")
    assert not summary["finished"] and list(summary["failed"]) == ["huge-q8_0"]
    assert summary["files"]["huge-w8a16"]["verdict"] == "sound" and ft.load(out / "huge-w8a16")
    assert not list(out.glob("*.gguf")) and "huge-q8_0" not in (out / "README.md").read_text()


def test_each_file_has_a_verdict_of_its_own(tmp_path):
    base = bundle_of("llama")
    ruined = replace(base, params=base.params | {"final_norm.weight": -30 * base.params["final_norm.weight"]})
    judge = ft.run.Judge(base, ft.data.own_windows(base, 4, 16))
    models = {"same": base, "ruined": ruined}
    summary = ft.run.one_shot_each(
        base, lambda *_: models, list(models), out=tmp_path, evaluate=judge.evaluate, assess=judge.assess
    )
    assert [file["verdict"] for file in summary["files"].values()] == ["sound", "damaged"]
    assert (tmp_path / "README.md").read_text().count("badly damaged") == 1


@pytest.mark.slow
def test_a_wrapped_model_with_experts_gives_the_files_of_single_runs(cli, tmp_path):
    command = ("quantize --model", wrapped_families.published("qwen3_5_moe", tmp_path / "m"), QUICK, "--out")
    cli(*command, tmp_path / "run", "--format q8_0 q4_0 w8a16")
    for format, name in (("q4_0", "m-q4_0.gguf"), ("w8a16", "m-w8a16")):
        cli(*command, tmp_path / format, "--format", format)
        assert contents(tmp_path / "run" / name) == contents(only_model(tmp_path / format))


@pytest.mark.slow
def test_formats_of_every_kind_resume_together_and_are_those_of_single_runs(cli, tmp_path):
    ft.save(model := tmp_path / "base", ft.load(ODD | {"hidden_size": 256, "head_dim": 64, "intermediate_size": 224}))
    files = {"q2_k": "base-q2_k.gguf", "Q2_K": "base-Q2_K-mixed.gguf", "nvfp4": "base-nvfp4", "mlx-4": "base-mlx-4"}
    command = ("quantize --model", model, QUICK, "--out")
    for flag in ("--stop-at 1", ""):
        cli(*command, tmp_path / "run", "--format", *files, flag)
    for place, (format, name) in enumerate(list(files.items())[1:]):
        cli(*command, tmp_path / str(place), "--format", format)
        assert contents(tmp_path / "run" / name) == contents(only_model(tmp_path / str(place)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--format q4_0 q4", "q4 cannot be made. No format is called 'q4'"),
        ("--format q4_0 w8a16 --keep-precision embed=q8_0", "w8a16 cannot be made"),
        ("--max-size 30KB 1KB", "1KB cannot be made. The smallest"),
        ("--max-size 30KB big", "not a size"),
        ("--max-size 30KB 30000", "asked for twice"),
        ("--format q4_0 Q4_0", "asked for twice"),
        ("--format q4_0 q8_0 --max-size 1MB 2MB", "at most one to the other"),
        ("--format", "at least one value"),
    ],
)
def test_what_is_known_to_be_impossible_is_refused_before_any_work(arguments, cause, refused, model, tmp_path):
    assert cause in refused("quantize --model", model, arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "name"),
    [("org/Qwen3-0.6B", "Qwen3-0.6B"), ("runs/my cut/model", "my-cut"), ("runs/a/model.gguf", "a"), ("b.json", "b")],
)
def test_names_have_the_model_and_differ_by_more_than_case(model, name):
    chosen = {label: ft.methods.ChosenTypes({}, "float16", size) for size, label in enumerate(("q2_k", "Q2_K"))}
    assert list(targets.file_names(model, chosen).values()) == [f"{name}-q2_k", f"{name}-Q2_K-mixed"]
