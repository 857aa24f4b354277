"""What an editor asks for at a place in a file."""
