"""This layer decides which arguments each kernel is built with."""
