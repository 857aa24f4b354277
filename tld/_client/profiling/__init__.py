"""Runs NVIDIA's tools on a library, and reads what they say in terms of the kernel's lines."""
