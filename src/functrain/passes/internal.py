"""What the other packages use, and users should not."""

from functrain.passes._cut import Score, by_channel, shape_of, weights_of
from functrain.passes._obs import share_left_by_gptq
from functrain.passes._quantize import usual_group_size
from functrain.passes._solver import RIDGE, output_energy
from functrain.passes._sparsify import Method
