"""Takes the kernels that a request names through the stages."""
