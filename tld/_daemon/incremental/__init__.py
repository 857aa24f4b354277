"""Builds again as inputs change: for the watcher, for live kernels and for editors."""
