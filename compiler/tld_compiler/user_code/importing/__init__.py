"""Imports the modules of users."""
