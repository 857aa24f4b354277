"""What leaves the machine names no variable unasked, and lets no value be guessed cheaply."""

import pytest

import scripted
from harness import IMPORTS, Workspace, scale_kernel
from tld._daemon.execution.ray_clusters import Cluster
from tld._errors import ToolchainFault
from tld._protocol import fingerprints, wire
from tld._protocol.jobs import Inputs, Program
from tld._store import variables

SECRETS = {"DB_PASSWORD": "hunter2", "API_TOKEN": "swordfish"}
FOR_CPU = 'out_idx=[-1], target="c"'


def assert_keeps_secrets(data):
    assert b"DB_PASSWORD" not in data
    for value in SECRETS.values():
        fingerprint = fingerprints.of_variable(value)
        for form in (value, fingerprint, fingerprints.digest(value.encode())):
            assert form.encode() not in data
        assert bytes.fromhex(fingerprint) not in data


def test_an_archive_and_the_team_cache_keep_secrets(workspace, tmp_path):
    heads = {"whole.py": "ENV = os.environ.copy()", "named.py": "TOKEN = os.environ['API_TOKEN']"}
    for name, head in heads.items():
        workspace.write(name, f"{IMPORTS}import os\n{head}{scale_kernel(jit=FOR_CPU)}")
    team = {"TLD_REMOTE_CACHE": str(tmp_path / "team"), "TLD_REMOTE_SECRET": "a test's"}
    archives = [tmp_path / "a.tar", tmp_path / "b.tar"]
    for archive in archives:
        workspace.here("cache", "export", archive, ".", env=SECRETS | team)
    workspace.counters()
    shared = [path.read_bytes() for path in (tmp_path / "team").rglob("*") if path.is_file()]
    assert shared and archives[0].read_bytes() == archives[1].read_bytes()
    assert_keeps_secrets(b"".join([archives[0].read_bytes(), *shared]))
    assert b"API_TOKEN" not in b"".join(shared)

    image = Workspace(workspace.root, workspace.environ | {"TLD_HOME": str(tmp_path / "image")})
    image.here("cache", "import", archives[0])
    image.start_scripted_daemon()
    try:
        image.python_with("torch", "import tld; tld.load('named.py').compile()", env=SECRETS)
        assert image.counters()["elaborations"] == 0
    finally:
        image.stop()


@pytest.mark.parametrize("is_walked", [False, True])
def test_a_concealed_variable_matches_its_own_value_only(is_walked):
    def program(environ):
        return Program(*[None] * len(Program._fields))._replace(environ=environ)

    environ = {"DB_PASSWORD": "hunter2"}
    read = {name: fingerprints.of_variable(environ.get(name)) for name in [*environ, "UNSET"]}
    whole = {"environ": fingerprints.key_of(environ)} if is_walked else {}
    inputs = Inputs(environ=read, surroundings=whole)
    concealed = variables.concealed(inputs, "salt")
    assert concealed != variables.concealed(inputs, "another salt")
    assert fingerprints.key_of(environ).encode() not in wire.pack(concealed)
    expected = inputs._replace(environ={}) if is_walked else inputs
    assert variables.comparable(concealed, program(environ)) == expected
    for other in ({"DB_PASSWORD": "hunter3"}, {}):
        assert variables.comparable(concealed, program(other)) == concealed
    assert variables.comparable(inputs, program(environ)) == inputs  # as older archives have them


async def test_ray_is_told_nothing_of_the_environment(rig, monkeypatch):
    async def dispatch(cluster, request):
        sent.append(wire.pack(request))
        raise ToolchainFault("this test has no cluster")

    sent, fingerprint = [], fingerprints.of_variable(SECRETS["DB_PASSWORD"])
    monkeypatch.setattr(Cluster, "_dispatch", dispatch)
    monkeypatch.setattr(scripted, "INFO", scripted.INFO._replace(python_identity=fingerprint))
    rig.context.environ.update(SECRETS)
    rig.write("tld.toml", 'executor = "ray"')
    rig.write("k.py", IMPORTS + scale_kernel())
    with pytest.raises(ExceptionGroup):
        await rig.build()
    assert_keeps_secrets(sent[0])
