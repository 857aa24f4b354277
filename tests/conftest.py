"""Provides the fixtures of every tier of tests. CONTRIBUTING.md says which to choose."""

import os
import shutil

import pytest
from filelock import FileLock

from harness import Workspace
from rig import Rig
from toolchain import load_fast_lowering

LONGEST = {"test_ray.py", "test_dropin.py", "test_packaging.py", "test_team_cache.py"}


def pytest_collection_modifyitems(items):
    for item in items:
        if "prebuilt" in item.fixturenames:  # as it is for every home with real compilers
            item.add_marker("slow")
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    # Short files come last, so that the xdist workers finish together.
    items.sort(key=lambda item: (item.path.name not in LONGEST, item.path not in slow_files))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def prebuilt(tmp_path_factory):
    """A folder with what is slow to make and alike in every home. All xdist workers share it.

    `store` has the compiled fast-lowering library, and `indexes` collects the indexes of headers.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "prebuilt"
    (folder / "indexes").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        load_fast_lowering(folder / "store", tmp_path_factory.mktemp("scratch"))
    return folder


def _serve_new_home(folder, prebuilt, shares_indexes=True, without=()):
    """Yields a home that is made from `prebuilt`, and runs a shared daemon in it meanwhile."""
    workspace = Workspace.at(folder, folder / "home")
    shutil.copytree(prebuilt / "store", workspace.home / "store")
    if shares_indexes:
        (workspace.home / "headers").mkdir()
        (workspace.home / "headers/indexes").symlink_to(prebuilt / "indexes")
    workspace.start_shared_daemon(without)
    yield workspace.home
    workspace.stop()


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory, prebuilt):
    """The home of a daemon that stays warm from test to test."""
    yield from _serve_new_home(tmp_path_factory.mktemp("shared"), prebuilt)


@pytest.fixture(scope="module")
def module_home(tmp_path_factory, prebuilt):
    """The home of a second daemon, which only one file's tests share. They may spoil its cuts."""
    yield from _serve_new_home(tmp_path_factory.mktemp("module"), prebuilt, shares_indexes=False)


@pytest.fixture
def workspace(tmp_path, shared_home):
    """An empty folder, served by the shared daemon."""
    return Workspace.at(tmp_path / "work", shared_home)


@pytest.fixture
def own_workspace(tmp_path):
    """An empty folder with a home of its own, for tests that harm the daemon or need it cold."""
    workspace = Workspace.at(tmp_path / "work", tmp_path / "home")
    yield workspace
    workspace.stop()


@pytest.fixture
def own_tilelang(own_workspace, prebuilt):
    """An `own_workspace` whose TileLang server need not compile the fast-lowering library."""
    shutil.copytree(prebuilt / "store", own_workspace.home / "store")
    return own_workspace


@pytest.fixture(scope="session")
def unobserved_home(tmp_path_factory, prebuilt):
    """The home of a daemon on a Linux with neither Landlock nor seccomp's listener."""
    folder = tmp_path_factory.mktemp("unobserved")
    yield from _serve_new_home(folder, prebuilt, without=("landlock", "listener"))


@pytest.fixture(scope="session")
def scripted_home(tmp_path_factory):
    """The home of a daemon that has the executor of scripted.py, shared from test to test."""
    folder = tmp_path_factory.mktemp("scripted")
    workspace = Workspace.at(folder, folder / "home")
    workspace.start_scripted_daemon()
    yield workspace.home
    workspace.stop()


@pytest.fixture
def scripted(tmp_path, scripted_home):
    """An empty folder, served by a daemon that has the executor of scripted.py."""
    return Workspace.at(tmp_path / "work", scripted_home)


@pytest.fixture
def own_scripted(own_workspace):
    """An `own_workspace` whose daemon has the executor of scripted.py."""
    own_workspace.start_scripted_daemon()
    return own_workspace


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()
