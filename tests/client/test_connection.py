"""No reply reaches the wrong request, and a daemon that is stopped holds nobody for good."""

import contextlib
import os
import signal

import psutil
import pytest

from harness import IMPORTS, scale_kernel
from tld._client import connection, watchdog
from tld._protocol import wire
from tld._protocol.model import Stage
from tld._protocol.requests import Build, GetStatus, Report, Selection, Status


@pytest.fixture
def impatient(own_scripted, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(own_scripted.home))
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.05)
    daemon = psutil.Process(own_scripted.json("status")["pid"])
    yield daemon
    with contextlib.suppress(psutil.NoSuchProcess):
        daemon.resume()


def test_a_listener_that_raises_leaves_no_reply_for_the_next_request(scripted, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(scripted.home))
    path = scripted.write("k.py", IMPORTS + scale_kernel("one") + scale_kernel("two"))

    def build(name, on_other=None):
        selection = Selection(connection.current_context(), [f"{path}:{name}"])
        return connection.ask(Build(selection, Stage.LINK), Report, on_other)

    with pytest.raises(ZeroDivisionError):
        build("one", lambda _: 1 / 0)
    assert [kernel.name for kernel in build("two").kernels] == ["two"]


def test_two_messages_cannot_share_a_name():
    with pytest.raises(TypeError, match="two messages are named Build"):
        wire.message(type("Build", (), {}))


def test_a_stopped_daemon_is_replaced_and_the_user_is_told(impatient, capsys):
    assert connection.ask(GetStatus(), Status).pid == impatient.pid
    os.kill(impatient.pid, signal.SIGSTOP)
    assert connection.ask(GetStatus(), Status).pid != impatient.pid
    assert "does not answer; starting another" in capsys.readouterr().err


def test_status_names_a_stopped_daemon_and_stop_ends_it(impatient, own_scripted):
    os.kill(impatient.pid, signal.SIGSTOP)
    assert "does not answer; `tld stop` ends it" in own_scripted.here("status", status=3).stderr
    assert "has been killed" in own_scripted.here("stop").stdout
    assert not own_scripted.json("status")["running"]
