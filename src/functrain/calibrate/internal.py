"""What the other packages use, and users should not."""

from functrain.calibrate._sampled import backward_on_sampled_labels, summed
