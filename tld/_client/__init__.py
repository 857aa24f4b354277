"""The client: reaches the daemon, and loads and calls what it builds."""
