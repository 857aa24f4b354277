"""Adding to a records file keeps what people have written in it."""

import pytest

from harness import IMPORTS, scale_kernel
from tld._daemon.base import notices
from tld._daemon.base.scope import Requester
from tld._errors import UsageError
from tld._protocol import targets
from tld._protocol.model import Specialization
from tld._protocol.requests import WriteRecords
from tld._settings import StatedKernel
from tld._store import records_file
from tld._store.records import MAX_PER_KERNEL, RecordedCall

EDITED = """\
# Owned by the serving team.
format = 1

# The smallest batch.
[[kernel]]
address = "k.py:f"
args = { n = 2 }  # do not remove
# until the next release

# Added after an outage.
# See the report.
[[kernel]]
address = "k.py:f"
args = { n = 1024 }

# not recorded: k.py:g: it takes a lambda

# By hand.
[[kernel]]
address = 'z.py:f'
[kernel.args]
n = "2 ** 4"  # sixteen
"""
CARD = targets.usual_card("sm_90a")


def entry(n, **fields):
    return StatedKernel("k.py:f", Specialization("recorded", {"n": str(n)}, **fields))


def text_of(n):
    return f'[[kernel]]\naddress = "k.py:f"\nargs = {{ n = {n} }}\n\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_entries_go_in_order_and_each_comment_stays_with_its_own(tmp_path, newline):
    path = tmp_path / "r.toml"
    path.write_text(EDITED, newline=newline)

    assert records_file.merge(str(path), [entry(n) for n in (4096, 512, 2, 1, 512)]) == 3

    expected = EDITED
    for n, comment in [(1, "# The smallest"), (512, "# Added after"), (4096, "# By hand")]:
        expected = expected.replace(comment, text_of(n) + comment)
    assert path.read_bytes() == expected.replace("\n", newline).encode()


def test_an_entry_that_was_added_below_the_devices_stays_there(tmp_path):
    path = tmp_path / "r.toml"
    records_file.merge(str(path), [entry(1, device=CARD)], ["k.py:g: why"])
    by_hand = f"\n# Mine.\n{text_of(7)}".rstrip()
    path.write_text(before := path.read_text() + by_hand)
    new = [entry(2, device=CARD), entry(3, device=CARD._replace(sm_count=78))]

    assert records_file.merge(str(path), new, ["k.py:g: why", "k.py:h: why"]) == 2

    lines = iter(path.read_text().splitlines())
    assert all(line in lines for line in before.splitlines())
    assert list(records_file.read(str(path))) == [entry(1, device=CARD), *new, entry(7)]
    assert records_file.omissions(str(path)) == ["k.py:g: why", "k.py:h: why"]


def test_a_file_of_comments_alone_keeps_them(tmp_path):
    path = tmp_path / "r.toml"
    path.write_text("# Filled by the nightly run.")
    records_file.merge(str(path), [entry(1)])
    assert path.read_text().startswith("# Filled by the nightly run.\n")
    assert records_file.read(str(path)) == (entry(1),)


def test_a_file_that_cannot_take_a_table_is_left_alone(tmp_path):
    path = tmp_path / "r.toml"
    path.write_text(text := 'format = 1\nkernel = [{ address = "k.py:f" }]\n')
    with pytest.raises(UsageError, match=r"write it as \[\[kernel\]\]"):
        records_file.merge(str(path), [entry(1)])
    assert path.read_text() == text


async def test_calls_that_the_home_has_forgotten_are_named(rig):
    file = str(rig.write("k.py", IMPORTS + scale_kernel()))
    calls = [RecordedCall("scale", entry(n).specialization) for n in range(MAX_PER_KERNEL + 1)]
    await rig.daemon.records.update(file, lambda _: calls)

    written = await rig.ask(WriteRecords(rig.context, "r.toml"))

    assert written.added == MAX_PER_KERNEL
    (omission,) = records_file.omissions(written.path)
    assert omission.startswith(f"k.py:scale: any calls before its last {MAX_PER_KERNEL}")


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [("k.py", "<<<<<<< ours", "not valid TOML"), ("../k.py", "", "outside the project")],
)
async def test_a_call_that_the_file_does_not_get_is_warned_of(rig, file, text, words):
    rig.write("tld.toml", 'records = "r.toml"')
    rig.write("r.toml", text)
    file = str(rig.write(file, IMPORTS + scale_kernel()).resolve())
    scope, progress = rig.daemon.scopes.at(str(rig.root), Requester(rig.context)), []

    with notices.sent_to(progress.append):
        await rig.daemon.libraries.recorder.record(
            scope, file, "scale", entry(1).specialization, "c"
        )

    assert [words in notice.message for notice in progress] == [True]
