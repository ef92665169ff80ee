"""This package parses the command line, with the original implementations' flags, and prints help and results."""
