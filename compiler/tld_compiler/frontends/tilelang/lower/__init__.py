"""Runs TileLang's pipeline, and collects what it makes."""
