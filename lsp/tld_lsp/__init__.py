"""Implements the language server, which turns LSP into daemon requests and back.

A keystroke goes this way. `server` hands it to `Documents`, which keeps the new text. `Session`
asks `Folders` whether the file may run, and wakes `DaemonLink`, which sends the text to the daemon.
Each result that comes back updates the file's `Analysis`, and `Publisher` sends the editor the
diagnostics that have changed. The modules in `features` answer all other requests from the
`Analysis`, without waiting for the daemon.
"""
