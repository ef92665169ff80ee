"""Perplexity, latency and generation. None of them changes a state or the global RNG."""

from functrain.evaluate._generate import generate
from functrain.evaluate._measure import latency, perplexity

__all__ = ["generate", "latency", "perplexity"]
