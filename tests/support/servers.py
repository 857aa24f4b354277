"""Runs real servers for the team cache, on loopback only, each with a login of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session
import psutil
import redis

from harness import REPOSITORY, wait_until

LOOPBACK = "127.0.0.1"
PASSWORD = "password-7f3a9c"


def program(name):
    found = shutil.which(name, path=f"{REPOSITORY}/.tools/servers/bin:{os.environ['PATH']}")
    assert found, f"{name} is missing; `make test` installs it"
    return found


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def addresses_in_use(pid):
    """Every address that a process or its descendants listen on or are connected to."""
    found = set()
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                found |= {end.ip.removeprefix("::ffff:") for end in (each.laddr, each.raddr) if end}
    return found


class Folder:
    """Like the servers, it has `environ` for a client, and its entries can be read and written."""

    def __init__(self, folder):
        self.folder = folder / "team"
        self.environ = {"TLD_REMOTE_CACHE": str(self.folder)}

    def names(self):
        return [str(path) for path in self.folder.rglob("*") if path.is_file()]

    def read(self, name):
        return (self.folder / name).read_bytes()

    def write(self, name, data):
        (self.folder / name).write_bytes(data)

    def kill(self):
        pass


class _Server:
    def start(self, command, folder, answers):
        log = folder / "log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            wait_until(lambda: self.process.poll() is not None or answers(), "the server answers")
            assert self.process.poll() is None, log.read_text()
            assert addresses_in_use(self.process.pid) == {LOOPBACK}
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()


class Redis(_Server):
    def __init__(self, folder):
        (self.port,) = free_ports(1)
        self.environ = {"TLD_REMOTE_CACHE": f"redis://:{PASSWORD}@{LOOPBACK}:{self.port}"}
        self.client = redis.Redis.from_url(self.environ["TLD_REMOTE_CACHE"])
        options = ["--bind", LOOPBACK, "--port", str(self.port), "--requirepass", PASSWORD]
        self.start([program("redis-server"), *options, "--save", ""], folder, self._answers)

    def names(self):
        return [name.decode() for name in self.client.scan_iter()]

    def read(self, name):
        return self.client.get(name)

    def write(self, name, data):
        self.client.set(name, data)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class S3(_Server):
    """SeaweedFS. It is slow to start, so tests share one and each takes a new prefix."""

    def __init__(self, folder):
        parts = [f"{part}.port" for part in ("master", "volume", "filer", "s3")]
        ports = dict(zip([*parts, *(f"{p}.grpc" for p in parts)], free_ports(8), strict=True))
        self._ports, self.port = ports, ports["s3.port"]
        self.environ = {
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://{LOOPBACK}:{self.port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": LOOPBACK,
        }
        self.client = botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.environ["AWS_ENDPOINT_URL"],
            aws_access_key_id="tester",
            aws_secret_access_key=PASSWORD,
            config=botocore.config.Config(proxies={}, retries={"total_max_attempts": 1}),
        )
        login = {"accessKey": "tester", "secretKey": PASSWORD}
        user = {"name": "tester", "credentials": [login], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        command = [
            *(program("weed"), "server", "-s3", "-s3.config=users.json", "-dir=."),
            *(f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}", "-master.telemetry=false"),
            *("-master.peers=none", "-master.electionTimeout=1s"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
            *("-s3.port.iceberg=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.start(command, folder, self._answers)

    def take_new_prefix(self):
        self._prefix = uuid.uuid4().hex
        self.environ["TLD_REMOTE_CACHE"] = f"s3://team/{self._prefix}"

    def kill(self):
        super().kill()
        for name, port in self._ports.items():
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(
                missing_ok=True
            )

    def names(self):
        listing = self.client.list_objects_v2(Bucket="team", Prefix=f"{self._prefix}/")
        return [each["Key"] for each in listing.get("Contents", [])]

    def read(self, name):
        return self.client.get_object(Bucket="team", Key=name)["Body"].read()

    def write(self, name, data):
        self.client.put_object(Bucket="team", Key=name, Body=data)

    def _answers(self):
        errors = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
        with contextlib.suppress(*errors):
            self.client.create_bucket(Bucket="team")
        with contextlib.suppress(*errors):
            for _ in range(2):  # after its first write, it takes no more for 15 seconds
                self.write("ready", b"!")
            return True
