"""What the other packages use, and users should not."""

from functrain.losses._balance import choices
from functrain.losses._cross_entropy import at_least_fp32, logits_at_once
from functrain.losses._distillation import TAUGHT, top_logits
from functrain.losses._objectives import (
    before_padding,
    composed_of,
    head_factors,
    layout,
    logits_of,
    packed,
    routed,
    weighted_targets,
)
