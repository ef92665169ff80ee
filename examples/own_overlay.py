"""A new overlay, after VeRA (Kopiczko et al., 2024): two random matrices stay frozen, and two vectors are trained."""

from dataclasses import dataclass

import functrain as ft


@dataclass(frozen=True)
class Vera(ft.overlays.Overlay):
    rank: int = 8
    axes = {"a": "rank in", "b": "out rank", "inner": "rank", "outer": "out"}  # noqa: RUF012
    frozen = ("a", "b")

    def init(self, weight, key):
        (rows, columns), (for_a, for_b) = weight.shape, ft.random.split(key, 2)
        a = ft.random.normal(for_a, (self.rank, columns))
        b = ft.random.normal(for_b, (rows, self.rank))
        return {"a": a, "b": b, "inner": weight.new_full((self.rank,), 0.1), "outer": weight.new_zeros(rows)}

    def weight(self, weight, own):
        return weight + own["outer"][:, None] * (own["b"] * own["inner"]) @ own["a"]


def main(model="tiny-llama", out="runs/vera", stop_at=None):
    """Train it on a model with half of its weights masked, while a quarter of the neurons are cut."""
    base = ft.load(model)
    data = ft.data.prepare("builtin:python", base.tokenizer, length=32, batch_size=4)
    base = ft.overlays.add(ft.passes.run(base, [], [ft.passes.sparsify(0.5, "sparse_magnitude")]), Vera())
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-2), axes=base.axes, frozen=base.frozen)
    cuts = ft.prune.gradual(base.axes, [ft.prune.plan(base.axes, base.params, "mlp", 0.25, steps=20)], score="random")
    state = step.init(base.params, masks=base.masks)
    return base, ft.fit(step, state, data.source, steps=20, out=out, bundle=base, edit=cuts, stop_at=stop_at)


if __name__ == "__main__":
    main()
