"""Answers one query that only the client's interpreter can, in a child process of it."""

import importlib.util
import os
import socket
from typing import NamedTuple

from tld._protocol import wire
from tld._source.discovery import read_source


@wire.message
class Parse(NamedTuple):
    """Asks for a file to be parsed by the client's Python. Answered by a `SourceFile`."""

    path: str
    data: bytes


@wire.message
class FindPackage(NamedTuple):
    """Asks where a top-level package is. Answered by `PackageFolders`."""

    name: str


@wire.message
class PackageFolders(NamedTuple):
    """The folders that hold a package, even if only an editable install's finder knows them."""

    folders: list[str]


def main(descriptor: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    match wire.receive(channel):
        case Parse(path, data):
            wire.send(channel, read_source(path, data))
        case FindPackage(name):
            wire.send(channel, PackageFolders(_folders_that_hold(name)))
    os._exit(0)  # freeing a large tree takes as long as building it


def _folders_that_hold(package: str) -> list[str]:
    spec = None if package == "__main__" else importlib.util.find_spec(package)
    if spec is None:
        return []
    places = spec.submodule_search_locations or [spec.origin or ""]
    return [os.path.dirname(place) for place in places if os.path.isabs(place)]
