"""The output folder and the files that describe it."""
