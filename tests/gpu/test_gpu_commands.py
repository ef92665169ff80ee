import json

import pytest
import torch

import functrain as ft
from helpers import CONFIGS, assert_same_bits, batch, bundle_of, read_json, rows_of

TRAINING = "--steps 6 --lr 0.001 --length 32 --batch-size 4"
SMALL = "-k 1 -l 32 -n 2 --calib-size 8 --prune-tokens 0 -t 0"
COMMANDS = {
    "pretrain": f"pretrain {TRAINING} --optimizer muon",
    "rigl": f"pretrain {TRAINING} --mask-method rigl --sparsity 0.5",
    "diagnose": f"diagnose {TRAINING}",
    "prune-train": f"prune-train {TRAINING}",
    "shrink": f"shrink {SMALL} --max-parameters 80%",
    "compress": "compress --pattern 2:4 --length 32 --calib-size 8",
    "awq": "compress --quant-cfg INT4_AWQ_CFG --length 32 --calib-size 8",
    "w4a16": "quantize --format w4a16 --length 32 --calib-size 8",
    "fp8": "quantize --format fp8-dynamic --length 32 --calib-size 8",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    wide = ft.load(CONFIGS["llama"] | {"hidden_size": 128, "intermediate_size": 256})
    ft.save(folder := tmp_path_factory.mktemp("source") / "model", wide)
    return folder


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_in_fp32_ends_where_it_does_on_a_cpu(name, cli, source, corpus, tmp_path):
    losses = []
    for device in ("cpu", "cuda"):
        where = ("--dtype float32 --device", device, "--data", corpus)
        cli(COMMANDS[name], "--model", source, *where, "--out", tmp_path / device)
        losses.append(json.loads(cli("eval --length 32 --model", tmp_path / device, *where).out)["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=5e-3)


@pytest.mark.parametrize("model", ["tiny-granitemoe", "tiny-gemma3"])
def test_other_families_shrink_and_train_in_bfloat16(model, cli, corpus, tmp_path):
    cli(
        "shrink --model",
        model,
        "-k 1 -l 32 -n 2 --calib-size 8 -f 32 --steps 20 --lr 0.01 -d",
        corpus,
        "--out",
        tmp_path,
    )
    assert rows_of(tmp_path)[-1]["loss"] < rows_of(tmp_path)[0]["loss"] - 0.3


def test_a_command_takes_the_gpu_and_bfloat16(cli, corpus, tmp_path):
    cli("prune-train --model tiny-llama --steps 20 --lr 0.01 --length 32 --data", corpus, "--out", tmp_path)
    assert rows_of(tmp_path)[-1]["loss"] < rows_of(tmp_path)[0]["loss"] - 0.5
    assert (read_json(tmp_path / "config.json")["options"]["dtype"] == "bfloat16") == torch.cuda.is_bf16_supported(
        False
    )


def test_a_gpu_writes_the_cpus_text():
    base, prompts = bundle_of("llama"), [[1, 2, 3, 4, 5], [6], [7, 8]]
    for how in ({}, {"beams": 2}, {"temperature": 1.0}):
        cpu, gpu = (ft.evaluate.generate(own.model, own.params, prompts, 8, **how) for own in (base, base.to("cuda")))
        assert gpu == cpu


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "granitemoe"])
def test_hidden_states_on_the_host_change_no_bit(family, monkeypatch):
    base, windows = bundle_of(family).to("cuda"), [batch(seed, 4, 40) for seed in range(2)]
    method = [ft.passes.refit(), ft.passes.quantize("w8a16")]
    on_the_gpu = ft.passes.run(base, windows, method)
    monkeypatch.setattr("functrain.models._stream._SHARE_OF_GPU", 0)
    assert ft.passes.Calibration(base.model, base.params, windows).stream.hidden[0].is_cpu
    assert_same_bits(ft.passes.run(base, windows, method).params, on_the_gpu.params)
