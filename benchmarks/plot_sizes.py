"""Plots file size against KL for SmolLM2-135M, from the table of gguf_quality.py's figures in docs/results.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"`([^`]+)`[^|]*\| ([\d.]+)(?:; ([\d.]+))? \| ([\d.]+) / ([\d.]+) ="


def main() -> None:
    text = (DOCS / "results.md").read_text(encoding="utf-8")
    rows = re.findall(ROW, text[text.index("| SmolLM2-135M | `Q4_K_M`") : text.index("| gpt2 | `q5_k`")])
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    panel = figure.subplots()
    theirs = [(float(other_size or size), float(kl)) for _, size, other_size, _, kl in rows]
    ours = [(float(size), float(kl)) for _, size, _, kl, _ in rows]
    for (name, *_), above, below in zip(rows, theirs, ours, strict=True):
        panel.annotate(
            name.replace("--max-size 78MB", "all in iq4_nl"), above, (6, -3), textcoords="offset points", size=8
        )
        panel.annotate(name, below, (6, 4 if name == "q5_0" else -3), textcoords="offset points", size=8)
    panel.plot(*zip(*theirs, strict=True), "s", color="tab:gray", label="llama-quantize, with an importance matrix")
    panel.plot(*zip(*ours, strict=True), "o", color="tab:blue", label="functrain quantize")
    panel.set(xlabel="SmolLM2-135M as a GGUF file, MB", ylabel="KL on WikiText-2 (lower is better)")
    panel.set(xlim=(75, 111), ylim=(0, 0.2))
    panel.grid(alpha=0.25)
    panel.legend(loc="upper right", fontsize=9)
    figure.savefig(DOCS / "img/size-and-kl.png", dpi=100)


if __name__ == "__main__":
    main()
