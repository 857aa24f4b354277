"""This layer takes the kernels that a request names through the stages."""
