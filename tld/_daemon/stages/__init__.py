"""This layer has each stage of a build by itself: its key, its job and its stored result."""
