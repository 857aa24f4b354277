"""The watcher rescans or polls where file events are lost, used up or not to be trusted."""

import asyncio
import errno
import threading
from pathlib import Path

import pytest
from watchdog.observers import inotify_c

from harness import IMPORTS, scale_kernel
from tld._daemon.incremental.watcher import Watcher


async def test_an_overflow_of_the_kernels_queue_asks_for_a_rescan(tmp_path, monkeypatch):
    received, resume = asyncio.Queue(), threading.Event()
    read = inotify_c.InotifyFD._read_event_buffer

    def held_up(*arguments, **options):
        """As on a loaded machine, until the kernel's queue has overflowed."""
        resume.wait()
        return read(*arguments, **options)

    monkeypatch.setattr(inotify_c.InotifyFD, "_read_event_buffer", held_up)
    watcher = Watcher(received.put_nowait)
    watcher.watch({str(tmp_path)})
    try:
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
            (tmp_path / f"file{number % 2}").write_text("x")
        resume.set()
        while (path := await received.get()) is not None:
            assert path.startswith(str(tmp_path))
    finally:
        resume.set()
        watcher.close()


async def test_with_no_watches_left_it_polls(tmp_path, monkeypatch, caplog):
    def exhausted(*_):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    # The limit is the whole machine's, so it is not really used up.
    monkeypatch.setattr(inotify_c.InotifyFD, "add_callback", exhausted)
    received = asyncio.Queue()
    watcher = Watcher(received.put_nowait)
    watcher.watch({str(tmp_path)})
    try:
        assert [await received.get(), await received.get()] == [None, None]
        assert "polled instead" in caplog.text
    finally:
        watcher.close()


@pytest.mark.parametrize(("kind", "forced"), [("lustre", False), ("ext4", True)])
async def test_where_events_cannot_be_trusted_it_polls(tmp_path, mounted, kind, forced):
    mounted(("/", tmp_path, kind, "rw"))
    received = asyncio.Queue()
    watcher = Watcher(received.put_nowait)
    watcher.watch({str(tmp_path)}, forced)
    watcher.close()
    assert received.get_nowait() is None


def test_the_setting_forces_polling(own_scripted):
    own_scripted.write("tld.toml", "poll = true")
    own_scripted.write("k.py", IMPORTS + scale_kernel())
    own_scripted.here("serve")
    own_scripted.counters()
    assert "files are polled" in own_scripted.here("logs").stdout
