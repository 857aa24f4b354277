"""The kernel languages, TileLang and TVMScript, and the code that they share."""
