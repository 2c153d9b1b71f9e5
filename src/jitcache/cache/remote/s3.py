"""S3 and its like. An entry is an object, and a lease is one that is written conditionally.

The client is botocore. obstore imports faster, but hangs in a child that is forked after its first request.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from jitcache.cache.circuit_breaker import RefusedError
from jitcache.cache.entry import FORMAT_VERSION, MAX_BYTES, Key, qualifier
from jitcache.cache.remote import backend

_URL = re.compile(r"s3://([\w.\-]+)((?:/[^/?#@\0-\x1f]+)*)/*")
_ENTRY = re.compile(r".*/([0-9a-f]{64})/([0-9a-f]{64})\.entry")
_LEASES = f"jitcache-leases-v{FORMAT_VERSION}/"
_ABSENT = ("NoSuchKey", "404")
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict")


class S3:
    library = "botocore.session"

    def __init__(self, url: str) -> None:
        if not (match := _URL.fullmatch(url)):
            raise ValueError("it must be s3://BUCKET/PREFIX, with the keys and the endpoint in the AWS_* variables")
        self.where = url
        self._bucket, self._prefix = match[1], f"{match[2]}/".lstrip("/")
        self._connected: Any = None

    def get(self, key: Key, use: bool) -> bytes | None:
        if not (reply := self._request("get_object", _path(key), _ABSENT)):
            return None
        with reply["Body"] as body:
            return bytes(body.read()) if reply["ContentLength"] <= MAX_BYTES else b""

    def put(self, key: Key, data: bytes) -> None:
        self._request("put_object", _path(key), Body=data)

    def remove(self, key: Key) -> None:
        self._request("delete_object", _path(key))

    def keys(self, request: str, kind: str) -> list[Key]:
        return [key for page in self.scan(kind, f"{request}/") for key in page]

    def scan(self, kind: str, below: str = "") -> Iterator[list[Key]]:
        for page in self._pages(_root(kind) + below):
            yield [Key(match[1], match[2], kind) for each in page if (match := _ENTRY.fullmatch(each["Key"]))]

    def lease(self, key: Key) -> backend.Lease:
        return _Lease(self._request, f"{_LEASES}{key.kind}-{key}.lock")

    def sweep(self, dry_run: bool) -> int:
        def versions() -> set[tuple[str, str]]:
            return {(each["Key"], each["ETag"]) for page in self._pages(_LEASES) for each in page}

        if lapsed := versions():
            time.sleep(backend.LEASE_SECONDS)
            lapsed &= versions()
        for path, _ in () if dry_run else lapsed:
            self._request("delete_object", path.removeprefix(self._prefix))
        return len(lapsed)

    def explain(self, error: Exception) -> OSError | RefusedError:
        import botocore.exceptions as errors

        if isinstance(error, errors.ClientError):
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if not re.fullmatch("[A-Za-z]{1,40}", code := _code(error)):
                return OSError(f"it answered with HTTP {status}")
            is_outage = status >= 500 and code != "NotImplemented"
            return (OSError if is_outage else RefusedError)(f"it refused the request ({code})")
        if isinstance(error, errors.NoCredentialsError | errors.PartialCredentialsError):
            return OSError("there are no keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE")
        if isinstance(error, errors.SSLError):
            return OSError("TLS failed, or its certificate is not accepted; AWS_CA_BUNDLE names a CA")
        if isinstance(error, errors.ConnectionError | errors.HTTPClientError):
            return OSError("it cannot be reached")
        return OSError(f"it is not S3, or an AWS_* variable is wrong ({type(error).__name__})")

    def _request(self, operation: str, path: str, expected: tuple[str, ...] = (), **fields: object) -> Any:
        """The reply, or None for one of the `expected` error codes."""
        from botocore.exceptions import ClientError

        try:
            return getattr(self._client(), operation)(Bucket=self._bucket, Key=self._prefix + path, **fields)
        except ClientError as error:
            if _code(error) not in expected:
                raise
        return None

    def _pages(self, folder: str) -> Iterator[list[dict[str, Any]]]:
        paginator = self._client().get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + folder):
            yield page.get("Contents", [])

    def _client(self) -> Any:
        if self._connected is None:
            import botocore.config
            import botocore.session

            config = botocore.config.Config(
                connect_timeout=backend.TIMEOUT_SECONDS,
                read_timeout=backend.TIMEOUT_SECONDS,
                retries={"mode": "standard", "total_max_attempts": 2},
                # Entries have their own checksum, and many servers do not know the newer kinds.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            region = os.environ.get("AWS_REGION") or None
            self._connected = botocore.session.Session().create_client("s3", region, config=config)
        return self._connected


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _root(kind: str) -> str:
    return f"jitcache-{qualifier(kind, '-')}v{FORMAT_VERSION}/"


def _path(key: Key) -> str:
    return f"{_root(key.kind)}{key.request}/{key.toolchain}.entry"


class _Lease:
    """Each renewal changes the object's ETag, and one that a waiter sees unchanged for long enough has lapsed.

    So no two clocks are compared.
    """

    def __init__(self, request: Callable[..., Any], path: str) -> None:
        self._request, self._path = request, path
        self._holder, self._progress, self._etag, self._since = "", "", "", 0.0  # as last seen or written

    def acquire(self, holder: str) -> bool:
        if not (reply := self._request("get_object", self._path, _ABSENT)):
            return self._write(holder, IfNoneMatch="*")
        with reply["Body"] as body:
            tokens, _, self._holder = body.read(200).decode(errors="replace").partition(" ")
        self._progress = tokens.partition(":")[2]
        if reply["ETag"] != self._etag:
            self._etag, self._since = reply["ETag"], time.monotonic()
        return time.monotonic() - self._since > backend.LEASE_SECONDS and self._write(holder, IfMatch=self._etag)

    def renew(self, progress: str) -> None:
        self._write(self._holder, progress, IfMatch=self._etag)

    def release(self) -> None:
        reply = self._request("head_object", self._path, _ABSENT)
        if reply and reply["ETag"] == self._etag:
            self._request("delete_object", self._path)

    def holder(self) -> str:
        return self._holder

    def progress(self) -> str:
        return self._progress

    def _write(self, holder: str, progress: str = "", **condition: str) -> bool:
        content = f"{os.urandom(8).hex()}:{progress} {holder}".encode()
        if reply := self._request("put_object", self._path, _TAKEN + _ABSENT, Body=content, **condition):
            self._holder, self._etag = holder, reply["ETag"]
        return bool(reply)
