"""Two homes share kernels through a real Redis, a real S3-compatible server and a folder."""

import json
import shutil
import signal
from collections import Counter

import pytest

import servers
from harness import EXAMPLES, IMPORTS, Workspace, scale_kernel, wait_until
from tld._remote import signing, storage
from tld._store.entries import Damaged

SECRET = "secret-51d0be"
KINDS = ("redis", "s3", "folder")


def every(*kinds):
    slow = pytest.param("s3", marks=pytest.mark.slow)
    cases = [slow if kind == "s3" else kind for kind in kinds or KINDS]
    return pytest.mark.parametrize("remote", cases, indirect=True)


@pytest.fixture(scope="module")
def s3_servers():
    started = []
    yield started
    for server in started:
        server.kill()


@pytest.fixture
def remote(request, tmp_path_factory, s3_servers):
    kind, folder = getattr(request, "param", "redis"), tmp_path_factory.mktemp("server")
    if kind == "s3":
        if not s3_servers or s3_servers[-1].process.poll() is not None:
            s3_servers.append(servers.S3(folder))
        s3_servers[-1].take_new_prefix()
        yield s3_servers[-1]
    else:
        yield (server := servers.Redis(folder) if kind == "redis" else servers.Folder(folder))
        server.kill()


def joined(workspace, remote):
    """The daemon runs before there is a remote, so only a client's environment can name it."""
    workspace.here("check", workspace.write("nothing.py", ""), status=None)
    workspace.environ |= remote.environ | {"TLD_REMOTE_SECRET": SECRET, "TLD_REMOTE_TIMEOUT": "5"}
    return workspace


@pytest.fixture
def alice(scripted, remote):
    return joined(scripted, remote)


@pytest.fixture
def bob(tmp_path, remote):
    workspace = Workspace.at(tmp_path / "another" / "checkout", tmp_path / "home")
    workspace.start_scripted_daemon()
    yield joined(workspace, remote)
    workspace.stop()


@pytest.fixture
def with_compilers(tmp_path, workspace, unobserved_home, remote):
    other = Workspace.at(tmp_path / "another" / "checkout", unobserved_home)
    return joined(workspace, remote), joined(other, remote)


class Built:
    """A build, with what it added to the counters."""

    def __init__(self, workspace, *arguments, **options):
        before = Counter(workspace.json("status")["counters"])
        done = workspace.here("build", *(arguments or ["k.py"]), "--json", **options)
        self.counted = Counter(workspace.json("status")["counters"]) - before
        self.work = (self.counted["lowerings"], self.counted["device_compiles"])
        self.kernels = json.loads(done.stdout)["kernels"]
        self.keys = [kernel["key"] for kernel in self.kernels]
        self.warnings = done.stderr.splitlines()


def give_kernel(*workspaces, directive="# tld: n=256"):
    text = f"{IMPORTS}\n{directive}\n{scale_kernel().lstrip()}"
    for workspace in workspaces:
        workspace.write("k.py", text)


def library_in(remote, key):
    (name,) = (name for name in remote.names() if name.endswith(f"/library/{key}"))
    return name


@every()
def test_a_second_home_takes_what_the_first_has_built(alice, bob, remote):
    give_kernel(alice, bob)
    first = Built(alice)
    assert library_in(remote, first.keys[0])
    second = Built(bob)
    assert (second.work, second.keys, second.warnings) == ((0, 0), first.keys, [])


def test_a_home_at_another_path_builds_examples_without_compiling(with_compilers, remote):
    alice, bob = with_compilers
    files = ["gemm.py", "rms_norm.py", "scale_add.py"]
    for each in (alice, bob):
        shutil.copytree(EXAMPLES, each.root, dirs_exist_ok=True)
    first = Built(alice, *files, "--target", "sm_90a")
    # No `status --wait`: a CI job has none.
    assert all(library_in(remote, key) for key in first.keys)

    second = Built(bob, *files, "--target", "sm_90a")
    assert second.work == (0, 0)
    assert second.keys == first.keys
    assert first.warnings == second.warnings == []
    assert second.counted["remote_hits"] == 2 * len(files)
    assert second.counted["remote_uploads"] == 0
    assert bob.json("cache", "stats")["counters"]["remote_hits"] >= 2 * len(files)
    for ours, theirs in zip(first.kernels, second.kernels, strict=True):
        with open(ours["library"], "rb") as one, open(theirs["library"], "rb") as other:
            assert one.read() == other.read()
    assert Built(bob, *files, "--target", "sm_90a").counted["remote_hits"] == 0


def test_a_program_runs_a_teammates_kernel_whose_header_is_at_another_path(with_compilers):
    alice, bob = with_compilers
    kernel = scale_kernel(factor=3).replace(
        "threads=128", "threads=128, prelude='#include \"a.h\"'"
    )
    for each in (alice, bob):
        each.write("include/a.h", "// nothing\n")
        flags = f"out_idx=[-1], target='c', compile_flags=['-I{each.root}/include']"
        each.write("k.py", IMPORTS + kernel.replace("out_idx=[-1]", flags))
    Built(alice)
    before = bob.counters()
    bob.write("tld.toml", "no-compile = true")  # as in a fleet
    code = "import tld, torch; print(tld.load('k.py')()(torch.ones(256)).sum().item())"
    assert bob.python_with("torch", code).stdout == "768.0\n"
    assert bob.work_since(before) == (0, 0)

    bob.write("include/a.h", "// something\n")
    assert Built(bob).work == (0, 1)


@every()
def test_a_tampered_entry_is_refused_rebuilt_and_mended(alice, bob, remote):
    give_kernel(alice, bob)
    name = library_in(remote, Built(alice).keys[0])
    tampered = bytearray(remote.read(name))
    tampered[len(tampered) // 2] ^= 1
    remote.write(name, bytes(tampered))

    built = Built(bob)
    assert (built.work, built.counted["remote_refused"]) == ((0, 1), 1)
    (warning,) = built.warnings
    assert warning.startswith("warning: refused an entry of the remote cache")
    bob.here("cache", "clear")
    assert Built(bob).work == (0, 0)


def test_entries_under_another_secret_are_refused(alice, bob):
    give_kernel(alice, bob)
    Built(alice)
    built = Built(bob, env={"TLD_REMOTE_SECRET": "another"})
    assert built.work == (1, 1)
    assert ["another TLD_REMOTE_SECRET" in each for each in built.warnings] == [True]


def test_a_signature_covers_the_name_and_every_byte():
    data = signing.signed(SECRET, "library", "a", b"entry")
    assert signing.verified(SECRET, "library", "a", data) == b"entry"
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]
    forgeries = [("library", "a", each) for each in [*flipped, data[:-1], data + b"!", b""]]
    for forgery in [*forgeries, ("library", "b", data), ("lowering", "a", data)]:
        with pytest.raises(Damaged):
            signing.verified(SECRET, *forgery)


def test_a_reader_writes_nothing_and_a_writer_shares_what_it_built_before(alice, bob, remote):
    give_kernel(alice, bob)
    url = alice.environ.pop("TLD_REMOTE_CACHE")
    alice.write("tld.toml", f'remote-cache = "{url}"\nremote-read-only = true')
    assert Built(alice).counted["remote_misses"] == 2
    alice.counters()
    assert remote.names() == []

    writer = Built(alice, env={"TLD_REMOTE_READ_ONLY": "0"})
    assert (writer.work, writer.counted["remote_uploads"]) == ((0, 0), 2)
    assert Built(bob, env={"TLD_REMOTE_READ_ONLY": "1"}).work == (0, 0)


def test_a_frozen_server_costs_one_time_out_and_is_used_again_when_it_is_back(alice, remote):
    alice.environ["TLD_REMOTE_TIMEOUT"] = "0.5"
    remote.process.send_signal(signal.SIGSTOP)
    errors = 0
    for _ in range(2):
        give_kernel(alice, directive="# tld: n=sweep(128, 256)")
        built = Built(alice)
        errors += built.counted["remote_errors"]
        assert built.work == (2, 2)
        assert built.warnings == [
            f"warning: building without the remote cache redis://127.0.0.1:{remote.port}: "
            "no answer in 0.5 s"
        ]
    assert errors == 1
    remote.process.send_signal(signal.SIGCONT)
    wait_until(lambda: alice.here("build", "k.py").stderr == "", "it is used again")
    assert all(library_in(remote, key) for key in built.keys)


def test_a_full_server_is_still_read(alice, bob, remote):
    give_kernel(alice, bob)
    Built(alice)
    remote.client.config_set("maxmemory", 1)
    bob.write("new.py", IMPORTS + scale_kernel())
    (warning,) = Built(bob, "new.py").warnings
    assert "cannot upload" in warning and "OutOfMemory" in warning
    assert Built(bob).work == (0, 0)


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("TLD_REMOTE_SECRET", "", "TLD_REMOTE_SECRET is not set"),
        ("TLD_REMOTE_READ_ONLY", "perhaps", "must be 1 or 0"),
        ("TLD_REMOTE_TIMEOUT", "soon", "must be a number of seconds"),
        ("TLD_REMOTE_CACHE", "redis://:hush@127.0.0.1:{port}", "AuthenticationError"),
        ("TLD_REMOTE_CACHE", "redis://127.0.0.1:{port}?password=hush", "AuthenticationError"),
        ("TLD_REMOTE_CACHE", "redis://me:hush/hush@127.0.0.1:{port}", "URL is not valid"),
        ("TLD_REMOTE_CACHE", "radish://:hush@127.0.0.1:{port}", "URL is not valid"),
    ],
)
def test_a_wrong_set_up_costs_one_warning_without_credentials(alice, remote, variable, value, said):
    give_kernel(alice)
    done = alice.here("check", "k.py", "--strict", env={variable: value.format(port=remote.port)})
    assert [said in line for line in done.stderr.splitlines()] == [True]
    printed = done.stderr + alice.here("logs", "-n", "1000").stdout
    assert [each for each in ("hush", servers.PASSWORD, SECRET) if each in printed] == []
    assert remote.names() == []


@every("s3")
def test_each_client_has_its_own_credentials(alice, remote):
    give_kernel(alice)
    (warning,) = Built(alice, env={"AWS_SECRET_ACCESS_KEY": "hush"}).warnings
    assert "the server said" in warning and "hush" not in warning
    assert remote.names() == []
    assert Built(alice).counted["remote_uploads"] == 2


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rediss://me:p@ss/word@host:1/2?ssl_password=x", "rediss://host:1/2"),
        ("redis://host?password=p@ss", "redis://…"),
        ("s3://bucket/prefix", "s3://bucket/prefix"),
    ],
)
def test_a_url_is_shown_without_its_login(url, shown):
    assert storage.public_name(url) == shown


def test_the_daemon_imports_no_client_library(scripted):
    code = """
        import sys
        from tld._daemon import lifecycle
        lifecycle.routes.answering(None)
        print(sorted({"redis", "fsspec", "s3fs", "botocore", "ray"} & sys.modules.keys()))
    """
    assert scripted.python(code).stdout == "[]\n"


@every("redis", "s3")
def test_a_server_that_dies_while_it_is_connected_fails_nothing(alice, remote):
    give_kernel(alice)
    Built(alice)
    remote.kill()
    give_kernel(alice, directive="# tld: n=sweep(*range(128, 1152, 128))")
    built = Built(alice)
    assert [kernel["status"] for kernel in built.kernels] == ["built"] * 8
    assert 1 <= len(built.warnings) <= 2  # one for reading, one for writing
    assert servers.PASSWORD not in str(built.warnings) + alice.here("logs", "-n", "1000").stdout
