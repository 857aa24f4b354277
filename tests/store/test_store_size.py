"""The store is pruned only to a size that the user has set, or to the default if there is none."""

import pytest

from harness import IMPORTS, scale_kernel
from rig import Rig, until
from tld._settings import Settings
from tld._store import size_limit

SMALL = 100_000


@pytest.fixture(autouse=True)
def small_default(monkeypatch):
    monkeypatch.setattr(size_limit, "DEFAULT_LIMIT", SMALL)


def fill(rig):
    """Writes more than the default allows, and returns a function that counts what is left."""
    store = rig.daemon.cache.store
    for number in range(30):
        store.write("host", f"{number:064x}", bytes(SMALL // 10))
    return lambda: sum(entry.size == SMALL // 10 for entry in store.entries())


async def build_with_a_new_daemon(tmp_path, folder):
    rig = Rig(tmp_path)
    rig.write(f"{folder}/k.py", IMPORTS + scale_kernel())
    await rig.build(folder)
    await rig.daemon.background.catch_up()
    await rig.close()


async def test_nothing_is_pruned_before_the_settings_are_read(rig):
    left = fill(rig)
    rig.write("tld.toml", 'cache-size = "1 GiB"')
    rig.write("k.py", IMPORTS + scale_kernel())
    rig.daemon.cache.put("toolchain", "0" * 64, "the first thing that a daemon writes")
    await rig.daemon.background.catch_up()
    await rig.build()
    await rig.daemon.background.catch_up()
    assert left() == 30

    rig.write("tld.toml", f"cache-size = {2 * SMALL}")
    await rig.build()
    await until(lambda: left() <= 20, "the store is within its new size")
    assert left() > 10


async def test_a_workspace_that_states_no_size_keeps_to_anothers(rig, tmp_path):
    left = fill(rig)
    settings = rig.write("large/tld.toml", 'cache-size = "1 GiB"')
    await build_with_a_new_daemon(tmp_path, "large")
    await build_with_a_new_daemon(tmp_path, "plain")
    assert left() == 30
    assert size_limit.limit_for(rig.daemon.cache.store, Settings("/")) == 1 << 30

    settings.write_text('cache-size = "1 Gi')
    await build_with_a_new_daemon(tmp_path, "plain")
    assert left() == 30

    settings.write_text("")
    await build_with_a_new_daemon(tmp_path, "plain")
    assert left() < 10
