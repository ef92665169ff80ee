"""The plot of size against KL, which `compare` and a run with several files share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from functrain.run._plots import Plot, as_label, drawn

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def size_against_kl(models: Mapping[str, Mapping[str, Any]]) -> Plot:
    """Return a plot with a point for each model, which has a label, its `bytes` and its `kl`."""

    def draw(axes: "Axes") -> None:
        points = [axes.plot(model["bytes"] / 1e6, model["kl"], "o")[0] for model in models.values()]
        axes.legend(points, [as_label(label) for label in models], fontsize=7)
        axes.set(xlabel="MB of weights", ylabel="KL from the reference, nats a token")
        axes.grid(alpha=0.25)

    return drawn("Size against KL", draw)
