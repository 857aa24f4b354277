"""Defines every message and record that crosses a process boundary or is stored.

`wire` is the framing, `model` the common records, `requests` what clients and the daemon say to
each other, and `jobs` what the daemon and its workers say. This package is also loaded into
compiler processes whose interpreter lacks tld, so it imports only the standard library and msgpack.

Records are named tuples: they are immutable, and a hundred times cheaper to define than
dataclasses, which a short-lived `tld` command would feel.
"""
