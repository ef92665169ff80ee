"""A file from llama.cpp's converter lends its layout and metadata to a model of any family that llama.cpp knows."""
