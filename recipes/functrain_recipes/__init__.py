"""One script for each `functrain` command. Copy one out, edit it, and run it with `python`.

A script's `main` takes its `Options` and returns its result, so one recipe can call another.
"""
