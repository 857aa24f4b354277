"""This layer turns what workers report into diagnostics on the lines of the current text."""
