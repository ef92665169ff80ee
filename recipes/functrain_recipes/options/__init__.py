"""The groups of options that commands share, and the functions that turn each group into library calls.

Paths are strings, so that options go to JSON and back unchanged.
"""
