"""Redis and MinIO on loopback, which can be stopped and started again with their data; and keys."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import Any, Self

PASSWORD = "s3cr3t-w0rd"
MINIO = shutil.which("minio") or str(Path(__file__).resolve().parents[2] / ".downloads/minio/bin/minio")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Server:
    url: str
    variables: dict[str, str]  # what a process needs in order to use it

    def __init__(self, folder: Path, port: int, command: list[str], environment: dict[str, str] | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port, self._command, self._environment = folder, port, command, environment
        self.start()

    def start(self) -> None:
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self._command, cwd=self.folder, env=self._environment, **quiet)
        deadline = time.monotonic() + 30
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{self._command[0]} did not start")
            time.sleep(0.02)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def _is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Redis(Server):
    def __init__(self, folder: Path, *options: str) -> None:
        import redis

        port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
        self.variables = {"JITCACHE_REMOTE": self.url}
        self.client: Any = redis.Redis.from_url(self.url)
        settings = ["--port", str(port), "--bind", "127.0.0.1", "--requirepass", PASSWORD]
        settings += ["--save", "", "--appendonly", "yes", "--appendfsync", "no"]
        super().__init__(folder, port, ["redis-server", *settings, *options], None)

    def names(self) -> list[str]:
        return sorted(name.decode() for name in self.client.scan_iter())

    def damage(self, name: str) -> None:
        for field in self.client.hkeys(name):
            self.client.hset(name, field, b"torn")

    def read_only(self) -> dict[str, str]:
        self.client.execute_command("ACL SETUSER server on >pw ~* +@read +@connection")
        return {"JITCACHE_REMOTE": f"redis://server:pw@127.0.0.1:{self.port}"}


class Minio(Server):
    BUCKET = "kernels"

    def __init__(self, folder: Path) -> None:
        port = free_port()
        self.url = f"s3://{self.BUCKET}/team/cache"
        self.variables = {
            "JITCACHE_REMOTE": self.url,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "builder",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        environment = {"MINIO_ROOT_USER": "builder", "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(folder)}
        environment["PATH"] = os.defpath
        environment |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        super().__init__(folder, port, [MINIO, "server", "--address", f"127.0.0.1:{port}", "data"], environment)
        self.client = self._client("s3")
        self.client.create_bucket(Bucket=self.BUCKET)

    def names(self) -> list[str]:
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.BUCKET).get("Contents", [])]

    def damage(self, name: str) -> None:
        self.client.put_object(Bucket=self.BUCKET, Key=name, Body=b"torn")

    def empty(self) -> None:
        for name in self.names():
            self.client.delete_object(Bucket=self.BUCKET, Key=name)

    def read_only(self) -> dict[str, str]:
        allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
        role = {"RoleArn": "arn:aws:iam::0:role/server", "RoleSessionName": "server", "Policy": policy}
        keys = self._client("sts").assume_role(**role)["Credentials"]
        return self.variables | {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def _client(self, service: str) -> Any:
        import botocore.session

        keys = {"aws_access_key_id": "builder", "aws_secret_access_key": PASSWORD, "region_name": "us-east-1"}
        return botocore.session.Session().create_client(
            service, endpoint_url=self.variables["AWS_ENDPOINT_URL"], **keys
        )

    def _is_ready(self) -> bool:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False


def write_keys(folder: Path) -> tuple[Path, Path]:
    """A new signing key, and its public key."""
    private, public = folder / "key.pem", folder / "key.pub"
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", private], check=True)
    subprocess.run(["openssl", "pkey", "-in", private, "-pubout", "-out", public], check=True)
    return private, public
