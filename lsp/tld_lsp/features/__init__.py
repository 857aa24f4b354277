"""Answers an editor's requests, with a module for each thing that it shows."""
