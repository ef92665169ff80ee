"""A Llama with a gate on attention (Qiu et al., 2025). It is trained, stopped, resumed, pruned and quantized."""

from dataclasses import replace

import functrain as ft


class Gated(ft.models.Decoder):
    """A new matrix reads attention's input, and gives a sigmoid gate for each channel of each head."""

    new_leaves = {"blocks.{i}.o_gate.weight": "(kv_heads.{i} group.{i} head_dim) residual"}  # noqa: RUF012

    def rewired(self, branch):
        if branch.kind != "attention":
            return branch

        def mix(params, outputs, context):
            q, k, v, gate = outputs
            return branch.mix(params, (q, k, v), context) * gate.sigmoid()

        return branch._replace(readers=(*branch.readers, f"{branch.writer}_gate"), mix=mix)


llama = ft.load("tiny-llama")  # or a Hub id, whose weights are kept
model = Gated(llama.decoder.config)
base = replace(llama, model=model, params=model.init(key=0) | llama.params)
data = ft.data.prepare("builtin:python", base.tokenizer, length=32, batch_size=8)
step = ft.make_step(ft.losses.next_token(model), ft.optim.adamw(3e-3), clip=1.0)

stopped = ft.fit(step, step.init(base.params), data.source, steps=40, out="runs/gated", bundle=base, stop_at=15)
resumed = ft.fit(step, step.init(base.params), data.source, steps=40, out="runs/gated", bundle=base)

trained = ft.load("runs/gated", architecture=Gated)  # no file holds code, so the class is handed back
windows = data.calibration(16)
pruned = ft.prune.shrink(trained, windows, ft.prune.Goal(ft.prune.Widths(kv_heads=1, group=2, mlp=32)))
small = ft.quantize(pruned, windows, "w4a16")
ft.save("gated-small", small, overwrite=True)

for name, bundle in {"trained": trained, "pruned": pruned, "quantized": small}.items():
    print(name, ft.evaluate.perplexity(bundle.model, bundle.params, data.held_out)["perplexity"])
