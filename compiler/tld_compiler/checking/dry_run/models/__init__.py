"""Models what each intrinsic reads, writes and signals. Importing this package registers them."""

from tld_compiler.checking.dry_run.models import (  # noqa: F401
    arithmetic,
    atomics,
    collectives,
    copies,
    synchronization,
    tensor_cores,
)
