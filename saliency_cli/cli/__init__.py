"""Commands, flags and console output: the only code that prints."""
