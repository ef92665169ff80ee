"""The Hessian's top 5 eigenpairs: `ft.curvature.top` beside power iteration with deflation on `torch.autograd`.

Both stop each pair at the same relative residual, and keep the gradient's graph between products. Power
iteration goes by magnitude, so it also finds negative eigenvalues, and goes on until it has the same five.
"""

import argparse
from functools import partial

import torch

from side_by_side import race, verdict

K = 5


def tokens(options: argparse.Namespace) -> torch.Tensor:
    import functrain as ft

    tokenizer = ft.io.load_tokenizer(options.model)
    return next(iter(ft.data.windows("builtin:python", tokenizer, length=options.length, limit=1)))["inputs"]


def ours(options: argparse.Namespace, rows: torch.Tensor):
    import functrain as ft

    base = ft.load(options.model)

    def solve() -> float:
        hessian = ft.curvature.hessian(ft.losses.next_token(base.model), base.params, ft.losses.token_batch(rows))
        values = ft.curvature.top(hessian, K, tolerance=options.tolerance).values
        print("Lanczos:", values.tolist(), flush=True)
        return float(values[-1])

    return solve


def power_iteration(options: argparse.Namespace, rows: torch.Tensor):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(options.model, attn_implementation="eager", dtype=torch.float32)
    params = list(model.parameters())

    def dot(xs, ys) -> float:
        return sum(float(torch.dot(x.flatten(), y.flatten())) for x, y in zip(xs, ys, strict=True))

    def solve() -> float:
        grads = torch.autograd.grad(model(rows, labels=rows).loss, params, create_graph=True)
        found = []
        values = []
        while sum(value > 0 for value in values) < K:
            image = [torch.randn_like(x) for x in params]
            value = None
            products = 0
            while True:
                for other in found:
                    torch._foreach_add_(image, other, alpha=-dot(image, other))
                length = dot(image, image) ** 0.5
                if value is not None and length**2 - value**2 <= (options.tolerance * value) ** 2:
                    break
                vector = image
                torch._foreach_div_(vector, length)
                image = [x.contiguous() for x in torch.autograd.grad(grads, params, vector, retain_graph=True)]
                value = dot(image, vector)
                products = products + 1
            found.append(vector)
            values.append(value)
            print(f"power iteration: {value:.6g} after {products} products", flush=True)
        return values[-1]

    return solve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--tolerance", type=float, default=0.03, help="a value's error is about its square")
    options = parser.parse_args()
    sides = {"functrain": ours, "power iteration": power_iteration}
    us, them = race({k: partial(x, options, tokens(options)) for k, x in sides.items()}, rounds=1, warmup=0).values()
    met = verdict("Time", 1 / us.times_as_fast_as(them), at_most=1)
    raise SystemExit(not (verdict("Peak memory", us.peak_bytes / them.peak_bytes, at_most=1) and met))


if __name__ == "__main__":
    main()
