"""Provides the fixtures that only the daemon's tests use."""

import pytest

from tld._daemon.base import mounts


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    """Takes mounts as (root, point, kind, options)."""

    def mount(*listed):
        rows = [("/", "/", "ext4", "rw"), *listed]
        text = "".join(f"1 0 0:1 {r} {p} rw - {kind} none {o}\n" for r, p, kind, o in rows)
        (tmp_path / "mountinfo").write_text(text)
        monkeypatch.setattr(mounts, "TABLE", tmp_path / "mountinfo")

    return mount
