"""Clients start a daemon by running `python -m tld._daemon MODE FD`.

The mode `shared` detaches, listens on the home's socket and closes FD once it does. The mode
`private` serves only the connection FD, for a client that cannot have the shared daemon.
"""

import os
import sys

if __name__ == "__main__":
    mode, descriptor = sys.argv[1], int(sys.argv[2])
    if os.fork():  # so that the client is left with no child to reap
        os._exit(0)

    from tld._daemon import lifecycle

    if mode == "private":
        lifecycle.serve_one(descriptor)
    else:
        lifecycle.serve_all(ready=descriptor)
