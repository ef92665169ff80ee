from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import functrain as ft
from devices import OPTIMIZERS, stepped
from helpers import CONFIGS, FAMILIES, assert_close, batch, bundle_of


def gradient(base, rows):
    loss, _, grads = ft.autodiff.value_and_grad(
        lambda params: ft.losses.next_token(base.model)(params, rows), base.params, first_order=True
    )
    return ft.tree.map(torch.Tensor.cpu, (loss, grads))


def padded(length=48):
    rows = batch(length=length)
    rows["weights"][::2, 20:], rows["weights"][1, :7] = 0, 0
    return rows


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_gpu_follows_the_cpu(optimizer):
    assert_close(ft.tree.map(torch.Tensor.cpu, stepped(optimizer, "cuda")), stepped(optimizer, "cpu"), 1e-3)


@pytest.mark.parametrize("rows", [batch(length=48), padded()], ids=["full", "padded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpus_fused_kernels_give_the_gradient_of_fp64(family, dtype, rows, monkeypatch):
    loss, grads = gradient(bundle_of(family, torch.float64), rows)
    monkeypatch.setattr("functrain.losses._cross_entropy._CPU_TILE", 0)
    monkeypatch.setattr("functrain.losses._cross_entropy.logits_at_once", lambda device: 256 * 50)
    base = bundle_of(family).to("cuda")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        found, ours = gradient(replace(base, model=replace(base.model, dtype=dtype)), rows)
    tolerance = 1e-4 if dtype == torch.float32 else 0.06
    assert found == pytest.approx(loss.item(), rel=tolerance / 10)
    assert ft.tree.norm(ft.tree.sub(ours, grads)) < tolerance * ft.tree.norm(grads)


def test_packed_records_take_one_attention_call_a_layer(monkeypatch):
    calls, kernel = [], ft._runtime.compat.flash_attention_by_span
    monkeypatch.setattr(
        "functrain._runtime.compat.flash_attention_by_span", lambda *given: calls.append(1) or kernel(*given)
    )
    base = bundle_of("llama").to("cuda")
    gradient(replace(base, model=replace(base.model, dtype=torch.bfloat16)), padded())
    assert len(calls) == CONFIGS["llama"]["num_hidden_layers"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_on_a_gpu_does_not_wait_for_it(optimizer):
    base = bundle_of("llama").to("cuda")
    objective = ft.losses.next_token(replace(base.model, dtype=torch.bfloat16))
    probes = {"ema": ft.probes.grad_ema(), "diagnostics": ft.probes.diagnostics()}
    step = ft.make_step(objective, OPTIMIZERS[optimizer], clip=1.0, probes=probes)
    state = step(step.init(base.params), padded(), donate=True)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, metrics = step(state, padded(), donate=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss"].isfinite()
