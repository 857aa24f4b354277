"""What each intrinsic reads, writes and signals. Importing a module here registers its models."""

from tld_compiler.checking.dry_run.models import (  # noqa: F401
    arithmetic,
    atomics,
    collectives,
    copies,
    synchronization,
    tensor_cores,
)
