"""Holds every use of a name that TileLang does not document. A test fails when one moves."""
