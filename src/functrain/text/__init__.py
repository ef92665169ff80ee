"""Tokenizers and chat templates. Their public names are in `functrain.io`, which loads them."""
