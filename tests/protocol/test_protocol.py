"""Frames, entries and directives are parsed safely, and bad frames do not harm the daemon."""

import contextlib
import os
import socket

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tld
from tld._daemon.rpc.server import Server
from tld._protocol import values, wire
from tld._protocol.jobs import Library
from tld._protocol.model import Context, Position, Signature, Specialization
from tld._protocol.requests import Fault, Fetch, GetStatus, Hello, Refusal, Status
from tld._source import directives
from tld._store import entries
from tld._store.store import Store

KEY = "0" * 64
quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text()
plain_data = st.recursive(
    scalars | st.binary() | st.floats(allow_nan=False),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(Fetch._fields) | st.text(), inner, max_size=4)
    ),
    max_leaves=12,
)
texts = st.dictionaries(st.text(), st.text(), max_size=3)
paths = st.binary().map(os.fsdecode)
contexts = st.builds(lambda *f: Context(*f), paths, paths, texts, st.lists(paths, max_size=2))
specializations = st.builds(
    lambda *fields: Specialization("cli", *fields), texts, st.lists(st.text(), max_size=2)
)
fetches = st.builds(lambda *fields: Fetch(*fields), contexts, paths, st.text(), specializations)


def library(code):
    return Library(code, Signature("main", "main", "cpu", []), "c", "source", "c++")


@quick
@given(st.integers(0, 2**32), fetches)
def test_a_frame_decodes_to_what_was_encoded(request_id, request):
    frame = wire.encode_frame(request_id, request)
    assert wire.body_length(frame[:4]) == len(frame) - 4
    assert wire.decode_frame(frame[4:]) == (request_id, request)


@quick
@given(st.binary() | plain_data.map(lambda fields: msgpack.packb([1, "Fetch", fields])))
def test_arbitrary_bytes_raise_a_protocol_error(body):
    with pytest.raises(wire.ProtocolError):
        wire.decode_frame(body)


def test_unknown_fields_are_ignored_and_absent_ones_default():
    assert wire.decode_frame(msgpack.packb([7, "GetStatus", {"later": 1}])) == (7, GetStatus(False))


@quick
@given(st.binary(), st.data())
def test_an_entry_reads_back_whole_or_not_at_all(code, data):
    entry = entries.encode("library", KEY, library(code))
    assert entries.decode("library", KEY, entry, Library) == library(code)
    at = data.draw(st.integers(0, len(entry) - 1))
    flipped = entry[:at] + bytes([entry[at] ^ data.draw(st.integers(1, 255))]) + entry[at + 1 :]
    for damaged in (flipped, entry[:at], entry + b"\0"):
        with pytest.raises(entries.Damaged):
            entries.decode("library", KEY, damaged, Library)


@pytest.mark.parametrize(
    ("kind", "key"),
    [("library", "../" * 21 + "x"), ("..", KEY), ("a/b", KEY), ("library", KEY + "\n")],
)
def test_a_key_cannot_name_a_path(kind, key):
    with pytest.raises(ValueError, match="not the name of an entry"):
        Store("/store").path(kind, key)


arguments = st.recursive(
    scalars | st.floats(allow_nan=False),
    lambda inner: (
        st.tuples(inner)
        | st.lists(inner, max_size=3)
        | st.dictionaries(st.text(), inner, max_size=3)
    ),
    max_leaves=6,
)


@quick
@given(st.dictionaries(st.sampled_from(["M", "größe", "block_n"]), arguments), arguments)
def test_a_directive_gives_back_its_values(kwargs, option):
    written = ", ".join(f"{name}={values.describe(value)}" for name, value in kwargs.items())
    line = f"  # tld[pass_configs={values.describe(option)}]: {written}"
    parsed = directives.parse(line, Position("k.py", 1))
    assert {name: eval(text) for name, text in parsed.kwargs.items()} == kwargs
    assert eval(parsed.options[0]["pass_configs"]) == option


@quick
@given(st.sampled_from(["# tld:", "# tld[", "# <typecheck>"]), st.text(" =,:()[]'\"*#ab1\\\0"))
def test_any_directive_is_read_or_refused(start, rest):
    with contextlib.suppress(directives.DirectiveError):
        parsed = directives.parse(start + rest, Position("k.py", 1))
        assert parsed is None or all(map(str.isidentifier, parsed.kwargs))


@pytest.fixture
def connect(scripted):
    scripted.here("check")
    (path,) = (scripted.home / "run").glob("*/*.sock")
    with contextlib.ExitStack() as stack:

        def connection(greet=True):
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(str(path))
            if greet:
                wire.send(sock, Hello(wire.VERSION, tld.__version__))
                assert isinstance(wire.receive(sock), Hello)
            return sock

        yield connection
        sock = connection()
        wire.send(sock, GetStatus())
        assert isinstance(wire.receive(sock), Status), "the daemon still answers"


def framed(body):
    return len(body).to_bytes(4, "big") + body


@pytest.mark.parametrize(
    ("data", "words"),
    [
        pytest.param(framed(b"\xc1"), "not msgpack", id="malformed"),
        pytest.param(b"\xff\xff\xff\xff", "over the", id="oversized"),
        pytest.param(framed(b"\x91" * 100_000 + b"\x00"), "not msgpack", id="deeply nested"),
        pytest.param(
            framed(msgpack.packb([1, "Pickle", {}])), "unknown message", id="unknown type"
        ),
        pytest.param(
            framed(msgpack.packb([1, "GetStatus", {"wait": "no"}])), "expected bool", id="ill-typed"
        ),
        pytest.param(
            wire.encode_frame(1, Refusal(Fault.USAGE, "b")), "not a request", id="a reply"
        ),
    ],
)
def test_a_bad_frame_is_refused(connect, data, words):
    sock = connect()
    sock.sendall(data)
    assert words in wire.receive(sock).message


def test_another_version_is_told_both_versions(connect):
    sock = connect(greet=False)
    wire.send(sock, Hello(wire.VERSION + 1, "99.0"))
    message = wire.receive(sock).message
    assert tld.__version__ in message
    assert "99.0" in message


def test_a_half_sent_frame_holds_up_nobody(connect):
    connect().sendall(wire.encode_frame(1, GetStatus())[:-3])
    other = connect()
    wire.send(other, GetStatus())
    assert isinstance(wire.receive(other), Status)


def test_a_client_that_never_reads_is_dropped(connect):
    sock, requests = connect(), wire.encode_frame(1, GetStatus()) * 100
    with pytest.raises(ConnectionError):
        for _ in range(100_000):
            sock.sendall(requests)


def test_the_socket_is_private(connect, scripted):
    (path,) = (scripted.home / "run").glob("*/*.sock")
    assert path.stat().st_mode & 0o077 == 0


async def test_another_user_is_refused(rig, monkeypatch):
    """Only root could really be another, so the daemon takes itself for one."""
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    ours, theirs = socket.socketpair()
    with ours:
        wire.send(ours, Hello(wire.VERSION, tld.__version__))
        await Server(rig.daemon, None).serve_socket(theirs)
        assert "another user" in wire.receive(ours).message
