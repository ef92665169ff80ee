"""The command line: parsing, the originals' spellings of flags, help, messages and printed results."""
