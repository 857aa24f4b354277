"""This layer accepts connections, and reads the requests on them."""
