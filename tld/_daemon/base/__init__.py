"""What every part needs: the user's files, a request's scope, addresses and scheduling."""
