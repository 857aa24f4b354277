"""Follows the inputs of user code that are neither files nor variables.

The clock and random numbers differ in every run, so a kernel that they may reach is elaborated
again for each request. The rest of the client's state is handed on, and is part of the key.
"""
