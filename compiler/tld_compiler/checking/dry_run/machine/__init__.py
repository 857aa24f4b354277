"""Holds the state of a block while it runs: its threads, memories, barriers and clocks."""
