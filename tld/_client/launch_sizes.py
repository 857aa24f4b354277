"""Notes the dynamic sizes of a kernel's first launch, for `tld check` to dry-run it with.

The daemon names a file beside the call's record. Writing there needs no connection, so a launch
never waits for the daemon.
"""

import contextlib
import json
import os
import threading
from typing import Any

from tld._client import outputs
from tld._protocol.model import Signature


def is_dynamic(signature: Signature) -> bool:
    """Returns whether a kernel has any size that only a launch gives."""
    return any(
        "int" in parameter.dtype if parameter.shape is None else not extent.isdigit()
        for parameter in signature.parameters
        for extent in parameter.shape or ["1"]
    )


def note(path: str, signature: Signature, inputs: tuple[Any, ...]) -> None:
    """Writes a launch's sizes to `path`. A disk that cannot be written costs only those."""
    scratch = f"{path}.{os.getpid()}.{threading.get_ident()}"
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(scratch, "w") as file:
            json.dump(outputs.dynamic_sizes(signature, inputs), file)
        os.replace(scratch, path)
