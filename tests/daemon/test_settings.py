"""Settings files are read in the forms in which people save them."""

import codecs

import pytest

from tld import _settings
from tld._errors import UsageError

CLEAN = 'target = "sm_90a"\njobs = 3\ncache-size = "2 GiB"\nexclude = ["é/**"]\n'


def parse(data, name="tld.toml"):
    return _settings.parse(f"/project/{name}", data if isinstance(data, bytes) else data.encode())


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(codecs.BOM_UTF8 + CLEAN.encode(), id="BOM"),
        pytest.param(CLEAN.encode("utf-16"), id="UTF-16"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("sm_90a", "SM_90A"), id="capitals"),
        pytest.param(CLEAN.replace("sm_90a", "sm90a"), id="no underscore"),
        pytest.param(CLEAN.replace('"sm_90a"', '{ kind = "cuda", arch = "sm_90a" }'), id="table"),
        pytest.param(CLEAN.replace("2 GiB", "2048mib"), id="other unit"),
        pytest.param("[tool.tld]\n" + CLEAN, id="header of pyproject.toml"),
    ],
)
def test_a_variant_reads_as_the_clean_file(data):
    settings = parse(data)
    assert settings == parse(CLEAN)
    assert (settings.target, settings.jobs, settings.cache_size) == ("sm_90a", 3, 2 << 30)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('tagret = "c"', "unknown key `tagret`; did you mean `target`?"),
        ("no_compile = true", "did you mean `no-compile`?"),
        ('target = "hopper"', "`target`: unknown target `hopper`"),
        ('jobs = "8"', "`jobs`: must be a whole number above 0"),
        ("jobs = true", "`jobs`: must be a whole number above 0"),
        ('cache-size = "lots"', 'such as "10 GiB"'),
        ('exclude = "vendor"', "`exclude`: must be a list"),
        ('exclude = ["!"]', "`exclude`: '!' is not a pattern"),
        ('python = { tmv = "x" }', "did you mean `tvm`?"),
        ("[[kernel]]\nargs = {}", "needs an `address`"),
        ('[[kernel]]\naddress = "a"\narg = {}', "did you mean `args`?"),
        ("target = c", "not valid TOML"),
        (CLEAN.encode("latin-1"), "line 4 is not UTF-8"),
    ],
)
def test_a_mistake_is_named(data, words):
    with pytest.raises(UsageError, match=r"/project/tld\.toml") as raised:
        parse(data)
    assert words in str(raised.value)


def test_a_pyproject_without_a_table_is_passed_over():
    assert parse('[project]\nname = "tld-things"', "pyproject.toml") is None


def test_a_kernels_pass_configs_may_be_dotted_or_quoted():
    table = '[[kernel]]\naddress = "k"\npass-configs = {{ {} = true }}'
    assert parse(table.format("tl.enable_fast_math")) == parse(
        table.format('"tl.enable_fast_math"')
    )


def test_bad_settings_stop_a_command_with_status_2(scripted):
    path = scripted.write("pyproject.toml", "[tool.tld]\njbos = 2")
    assert (
        scripted.tld("check", status=2).stderr
        == f"error: {path}: unknown key `jbos`; did you mean `jobs`?\n"
    )
