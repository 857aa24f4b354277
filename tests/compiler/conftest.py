"""Provides the fixtures that only the compiler's tests use."""

import pytest

import plain_workers


@pytest.fixture(scope="session")
def plain_server(tmp_path_factory):
    with plain_workers.server(tmp_path_factory.mktemp("server") / "scratch") as control:
        yield control


@pytest.fixture
def plain(tmp_path, plain_server):
    """An empty folder, whose code runs in real workers that have no compiler."""
    (tmp_path / "work").mkdir(exist_ok=True)
    return plain_workers.PlainWorkers((tmp_path / "work").resolve(), plain_server)
