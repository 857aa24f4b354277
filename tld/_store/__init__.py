"""Reads and writes what tld keeps on disk. docs/formats.md describes the formats."""
