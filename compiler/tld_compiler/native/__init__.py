"""Turns generated code into a library: NVRTC or nvcc, the host compiler, the linker."""
