"""This layer gets a running program its library, and records what the program asked for."""
