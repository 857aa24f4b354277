"""Connections, and the requests on them."""
