"""This package has the frontends for TileLang and TVMScript, and the code that they share."""
