"""This layer builds again as inputs change, for the watcher, live kernels and editors."""
