"""Joins a Ray cluster, or starts a private Ray that talks to nothing beyond this machine."""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from tld._daemon.base import machine
from tld._errors import ToolchainFault

LOOPBACK = "127.0.0.1"
CLIENT_PORT = 10001  # where a head node serves Ray Client
# Ray reads these as it is imported.
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Without this, Ray swaps a loopback address for the one that has a route to the internet.
STAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 512 << 20
_LONGEST_TEMPORARY_FOLDER = 20  # Ray puts sockets some 85 characters below it


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins the cluster at `address` or else at RAY_ADDRESS. With neither, starts a private Ray."""
    os.environ.update(NO_REPORTS)
    address = address or os.environ.get("RAY_ADDRESS", "")
    os.environ.pop("RAY_ADDRESS", None)
    with contextlib.ExitStack() as stack:
        if address in ("", "local"):
            folder = stack.enter_context(short_temporary_folder())
            ray = _start(folder)
        else:
            ray = _join(address)
        stack.callback(ray.shutdown)
        yield


def short_temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder whose path is short enough for Ray's sockets."""
    usual = tempfile.gettempdir()
    parent = usual if len(usual) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    return tempfile.TemporaryDirectory(prefix="tld-", dir=parent, ignore_cleanup_errors=True)


def without_dashboard() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which a head node starts without the dashboard's process.

    `include_dashboard=False` still starts the dashboard's process, and even with usage statistics
    off that asks the clouds' metadata services where it is. No option stops it. This uses a private
    name, and raises before anything has started if the name has moved.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def _start(folder: str) -> Any:
    # The token keeps this machine's other users from running code through Ray's ports.
    os.environ.update(STAY_ON_LOOPBACK, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    ray = _import_ray()
    with without_dashboard():
        ray.init(
            address="local",
            num_cpus=machine.job_slots(),
            num_gpus=0,
            resources={"TPU": 0},  # detecting them may ask a metadata service too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address=LOOPBACK,
            _temp_dir=folder,
        )
    return ray


def _join(address: str) -> Any:
    if address != "auto":
        host, port = _check_reachable(address.removeprefix("ray://"))
        if host in (LOOPBACK, "localhost", "::1"):
            os.environ.update(STAY_ON_LOOPBACK)
        if port == CLIENT_PORT and "://" not in address:
            address = f"ray://{address}"
    ray = _import_ray()
    try:
        ray.init(address=address, log_to_driver=False)
    except ConnectionError as error:
        if address == "auto" or "://" in address:
            raise
        raise ToolchainFault(
            f"cannot join {address} ({error.__cause__ or error}); this machine must be one of its "
            f"nodes, or else name the head's Ray Client port, {CLIENT_PORT}"
        ) from None
    return ray


def _check_reachable(address: str) -> tuple[str, int]:
    """Returns the host and port if something listens there. Ray would retry for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise ToolchainFault("its address must be HOST:PORT or `auto`")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ToolchainFault(
            f"nothing answers at {host}:{port}: {error.strerror or error}"
        ) from None
    return host, port


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise ToolchainFault(f"install tld's `ray` extra for {sys.executable}") from None
    return ray
