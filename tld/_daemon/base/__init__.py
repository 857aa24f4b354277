"""This layer has what all others need: the user's files, scopes, addresses and scheduling."""
