"""The language server: turns LSP into daemon requests and back."""
