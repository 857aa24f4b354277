"""A home works on a cluster, where several hosts share it over the network."""

import os
from types import SimpleNamespace

from tld import _home
from tld._daemon.scratch import scratch_folder


def test_a_runtime_folder_from_another_host_is_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv("TLD_HOME", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "absent"))
    assert _home.current().run.startswith(f"{tmp_path}/tld/run/")
    (tmp_path / "absent").mkdir()
    assert _home.current().run == f"{tmp_path}/absent/tld"


def test_hosts_that_share_a_home_share_only_what_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(tmp_path))
    seen = []
    for host in ("node1", "node2"):
        monkeypatch.setattr(os, "uname", lambda host=host: SimpleNamespace(nodename=host))
        home = _home.current()
        seen.append({home.socket, home.log, home.scratch, home.store})
    assert seen[0] & seen[1] == {f"{tmp_path}/store"}


def test_scratch_files_stay_off_the_network(tmp_path, mounted):
    mounted(("/", f"{tmp_path}/n\\040fs", "nfs4", "rw"))
    for name, is_inside in [("n fs", False), ("disk", True)]:
        with scratch_folder(_home.Home("", f"{tmp_path}/{name}", "")) as folder:
            assert folder.startswith(str(tmp_path)) == is_inside
        assert not os.path.exists(folder)
