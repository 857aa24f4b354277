"""A compiler reads the headers and then waits for the body. Here cpp stands in for cicc."""

import fcntl
import os
from pathlib import Path

import pytest

from harness import wait_until
from tld_compiler.native.compilers import head_start

COMMAND = ["g++", "-E", "-P", "in.cc", "-o", "out.txt"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    head_start._abandon()


def front_end(value):
    return head_start.FrontEnd(COMMAND, dict(os.environ), f"#define VALUE {value}")


def begin_and_wait(value):
    head_start.begin(front_end(value))
    body = head_start._waiting.body
    wait_until(lambda: fcntl.fcntl(body, fcntl.F_GETLEASE) != fcntl.F_WRLCK, "it opens the body")
    return body


def test_it_reads_a_body_that_is_written_after_it_has_asked_for_it():
    begin_and_wait(1)
    assert head_start.finish(front_end(1), "#warning mind\nint x = VALUE;").count(
        "warning: #warning"
    )
    assert Path("out.txt").read_text().strip() == "int x = 1;"


def test_other_headers_get_nothing_of_it():
    head_start.begin(front_end(1))
    assert head_start.finish(front_end(2), "int x = VALUE;") is None
    assert not Path("out.txt").exists()


def test_a_later_start_takes_its_place():
    head_start.begin(front_end(1))
    head_start.begin(front_end(2))
    assert head_start.finish(front_end(2), "int x = VALUE;") == ""
    assert Path("out.txt").read_text().strip() == "int x = 2;"


def test_it_fails_when_its_lease_is_broken():
    fcntl.fcntl(begin_and_wait(1), fcntl.F_SETLEASE, fcntl.F_UNLCK)
    assert head_start._waiting.process.wait() != 0
    assert head_start.finish(front_end(1), "int x = VALUE;") is None
