"""What the other packages use, and users should not."""

from functrain.optim._moments import adam_denominator
from functrain.optim._partition import is_router
from functrain.optim._scaling import LeafChoice, clip_factor
from functrain.optim._transform import require_transform, updated
