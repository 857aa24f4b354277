"""Gets a running program its library, and records what it asked for."""
