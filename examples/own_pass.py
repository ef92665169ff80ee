"""A new pass: RIA (Zhang et al., 2024) scores a weight against its row and its column, and by its input's size."""

import torch

import functrain as ft


def ria(site: ft.passes.Site) -> ft.passes.Site:
    live = []
    for size in site.weight.abs().split(site.heights):  # one matrix at a time
        relative = size / size.sum(0) + size / size.sum(1, keepdim=True)
        live.append(ft.sparse.Pattern(2, 4).choose(relative * site.statistics.squares**0.25))
    return site.with_weight(site.weight, torch.cat(live))


def main(model: str = "tiny-llama") -> ft.Bundle:
    base = ft.load(model)
    data = ft.data.prepare("builtin:python", base.tokenizer, length=32, batch_size=4, eval_windows=8)
    # It reads `squares` alone, so it needs nothing more. The driver calibrates, shows progress, and resumes.
    method = [ft.passes.Pass(ria, needs=()), ft.passes.quantize(ft.quant.Quantizer("int8", "row"), rounding="gptq")]
    small = ft.passes.run(base, data.calibration(16), method, folder=f"runs/ria-{model}/blocks")
    print(ft.evaluate.perplexity(small.model, small.params, data.held_out))
    ft.save(f"runs/ria-{model}/model", small, allow_dequantized=True)  # no quantized format holds GPT-2
    return small


if __name__ == "__main__":
    main()
