"""One script for each `functrain` command. Copy one out, edit it, and run it with `python`."""
