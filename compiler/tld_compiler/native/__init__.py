"""Turns generated code into a library: the device compiler, the host compiler, the linker."""
