import pytest

from harness import Workspace
from rig import Rig

REAL_COMPILERS = {"shared_home", "module_home", "unobserved_home"}


def pytest_collection_modifyitems(items):
    for item in items:
        if not REAL_COMPILERS.isdisjoint(item.fixturenames):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def _home_in(folder):
    yield folder / "home"
    Workspace.at(folder, folder / "home").stop()


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    """The home of a daemon that stays warm from test to test."""
    yield from _home_in(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="module")
def module_home(tmp_path_factory):
    """The home of a second daemon, which only one file's tests share."""
    yield from _home_in(tmp_path_factory.mktemp("module"))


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


@pytest.fixture(scope="session")
def unobserved_home(tmp_path_factory):
    """The home of a daemon on a Linux with neither Landlock nor seccomp's listener."""
    folder = tmp_path_factory.mktemp("unobserved")
    Workspace.at(folder, folder / "home").start_daemon_without("landlock", "listener")
    yield from _home_in(folder)


@pytest.fixture(scope="session")
def scripted_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    Workspace.at(folder, folder / "home").start_scripted_daemon()
    yield from _home_in(folder)


@pytest.fixture
def scripted(tmp_path, scripted_home):
    """An empty folder, served by a daemon that has the executor of scripted.py."""
    return Workspace.at(tmp_path / "work", scripted_home)


@pytest.fixture
def own_scripted(own_workspace):
    own_workspace.start_scripted_daemon()
    return own_workspace


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()
