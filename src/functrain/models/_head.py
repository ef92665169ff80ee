"""A head turns features into logits. Losses get the two apart, so that they need not hold all logits at once."""

from typing import NamedTuple, TypeAlias

from torch import Tensor

from functrain._runtime.kernels import at_least_fp32
from functrain.models._decoder.layers import linear


class CurvedHead(NamedTuple):
    """This head has a bias, or a soft cap as Gemma's has: `cap * tanh(scale * (x @ W.T + bias) / cap)`."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    def logits(self, features: Tensor) -> Tensor:
        leaves = {"head.weight": self.weight} | ({} if self.bias is None else {"head.bias": self.bias})
        product = at_least_fp32(linear(leaves, "head", features))
        return self.scale * product if self.cap is None else self.cap * (product * (self.scale / self.cap)).tanh()

    def slopes(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of each of the `logits` by its own product."""
        return self.scale if self.cap is None else self.scale * (1 - (logits / self.cap).square())


Head: TypeAlias = Tensor | CurvedHead | None
"""A plain matrix multiplies the features. With None, the features are the logits already."""


def logits_of(features: Tensor, head: Head) -> Tensor:
    """Return the logits, in at least fp32."""
    if isinstance(head, CurvedHead):
        return head.logits(features)
    return at_least_fp32(features if head is None else linear({"head.weight": head}, "head", features))
