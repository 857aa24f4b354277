"""Keeps an editor's open buffers checked."""
