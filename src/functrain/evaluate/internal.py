"""What the other packages use, and users should not."""

from functrain.evaluate._generate import for_writing
