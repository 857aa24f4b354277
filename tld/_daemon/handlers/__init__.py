"""This package has the handlers of requests, a module for each feature. `routes` imports them."""
