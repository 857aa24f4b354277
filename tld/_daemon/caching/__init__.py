"""This layer finds results by their keys: in memory, in the store and in the team's cache."""
