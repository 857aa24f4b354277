"""Holds all that differs among TileLang's versions. Each difference is probed for by itself."""
