"""A recipe in three stages, each with its training: prune neurons, sparsify to 2:4, and tune. It resumes anywhere."""

import functrain as ft

OUT = "runs/three"
STEPS = 10

base = ft.load("tiny-llama")
data = ft.data.prepare("builtin:python", base.tokenizer, length=32, batch_size=8)
step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(3e-3), clip=1.0, axes=base.axes)


def prune(state):
    widths = ft.prune.Widths.of(base.axes, state.params)._replace(mlp=32)
    smaller = ft.prune.shrink(base.at(state), data.calibration(16), ft.prune.Goal(widths))
    return step.init(smaller.params)


def sparsify(state):
    sparse = ft.compress(base.at(state), data.calibration(16), pattern="2:4")
    return step.init(sparse.params, masks=sparse.masks)


stages = [ft.run.Stage(1, begin=prune), ft.run.Stage(2, begin=sparsify), ft.run.Stage(3, last=True)]
for stage in stages[ft.run.current_stage(OUT) - 1 :]:
    state = step.init(base.params, masks=base.masks)
    result = ft.fit(step, state, data.source, steps=STEPS, out=OUT, bundle=base, stage=stage)
    base = base.at(result.state)
