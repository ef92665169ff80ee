"""A new pruning score: the sum of w^2 v over a unit's weights, where Adam's v stands in for the curvature."""

import functrain as ft


def saliency(axes, kind, state):
    curvature = ft.tree.find(state.opt, "nu")
    return ft.axes.reduce(axes, {name: state.params[name].square() * v for name, v in curvature.items()}, kind)


if __name__ == "__main__":
    base = ft.load("tiny-llama")
    data = ft.data.prepare("builtin:python", base.tokenizer, length=32, batch_size=8)
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(3e-3), axes=base.axes)
    plan = ft.prune.plan(base.axes, base.params, "mlp", 0.5, steps=20, warmup=2)
    edit = ft.prune.gradual(base.axes, [plan], score=saliency)
    result = ft.fit(step, step.init(base.params), data.source, steps=20, out="runs/saliency", bundle=base, edit=edit)
