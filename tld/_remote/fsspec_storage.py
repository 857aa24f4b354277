"""Stores entries in S3, a shared folder, or whatever else fsspec has a package for."""

import contextlib
import uuid

import fsspec


class FsspecStorage:
    """Implements `Storage` through fsspec, which also finds the credentials."""

    def __init__(self, url: str) -> None:
        self._files, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")
        self._is_folder = url.startswith("file://")
        if url.startswith("s3://"):
            self._files.connect()  # slow, so it must not count against a request's time-out

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        except FileNotFoundError:
            return None

    def has(self, name: str) -> bool:
        return bool(self._files.exists(f"{self._root}/{name}"))

    def write(self, name: str, data: bytes) -> None:
        path = f"{self._root}/{name}"
        if not self._is_folder:
            self._files.pipe_file(path, data)  # an object appears whole
            return
        temporary = f"{path}.{uuid.uuid4().hex}.tmp"
        self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        try:
            self._files.pipe_file(temporary, data)
            self._files.mv(temporary, path)
        except OSError:
            with contextlib.suppress(OSError):
                self._files.rm_file(temporary)
            raise
