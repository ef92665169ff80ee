"""Perplexity, latency, generation and ROUGE. None of them changes a state or the global RNG."""

from functrain.evaluate._generate import generate
from functrain.evaluate._measure import latency, perplexity
from functrain.evaluate._rouge import rouge

__all__ = ["generate", "latency", "perplexity", "rouge"]
