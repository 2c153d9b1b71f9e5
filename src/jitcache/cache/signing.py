"""Sign entries with Ed25519, and check them. Only a process with a key imports this."""

import re
from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key

from jitcache.cache.entry import DamagedError, Entry, UntrustedError

FORMAT_VERSION = 1

_FIELD = "signed"  # in the metadata, which every release carries along
_CONTEXT = b"jitcache entry signature %d\0" % FORMAT_VERSION


class Keyring:
    def __init__(self, private: Ed25519PrivateKey | None, trusted: Sequence[Ed25519PublicKey]) -> None:
        """Hold the keys. With no trusted keys, every entry is accepted."""
        self._private = private
        self._trusted = {key.public_bytes_raw().hex(): key for key in trusted}
        self._own = private.public_key().public_bytes_raw().hex() if private else None
        self.signs = private is not None
        self.checks = bool(trusted)
        self.trusts_itself = not trusted or self._own in self._trusted

    def require_signatures(self) -> None:
        """Trust only our own key if none is trusted yet, so that an entry without its signature is built again."""
        if self._private and self._own and not self.checks:
            self._trusted, self.checks = {self._own: self._private.public_key()}, True

    def sign(self, entry: Entry) -> Entry:
        if not self._private:
            return entry
        signed = {"version": FORMAT_VERSION, "key": self._own, "signature": self._private.sign(_message(entry)).hex()}
        return entry._replace(metadata=entry.metadata | {_FIELD: signed})

    def check(self, entry: Entry, data: bytes) -> None:
        """Raise UntrustedError if no trusted key claims the entry, and DamagedError if the claim is false."""
        if not self.checks:
            return
        signed = entry.metadata.get(_FIELD)
        if not isinstance(signed, dict):
            raise UntrustedError("it is not signed")
        signer, signature = signed.get("key"), signed.get("signature")
        if not isinstance(signer, str) or signer not in self._trusted:
            raise UntrustedError("it is signed by a key that is not trusted")
        try:
            raw = bytes.fromhex(signature)  # type: ignore[arg-type]
            self._trusted[signer].verify(raw, _message(entry))
            # What was signed is the packed form, so another spelling of the same entry is refused too.
            expected = {"version": FORMAT_VERSION, "key": signer, "signature": raw.hex()}
            if entry._replace(metadata=entry.metadata | {_FIELD: expected}).pack() != data:
                raise InvalidSignature
        except (InvalidSignature, TypeError, ValueError):
            raise DamagedError("its signature does not match") from None


def _message(entry: Entry) -> bytes:
    """The packed entry holds its key and its kind, so a signature cannot be moved to another."""
    metadata = {name: value for name, value in entry.metadata.items() if name != _FIELD}
    return _CONTEXT + entry._replace(metadata=metadata).pack()


def private_key(pem: str) -> Ed25519PrivateKey:
    """Parse a private key. The ValueError for a bad one quotes nothing of the file."""
    try:
        key = load_pem_private_key(pem.encode(errors="replace"), None)
    except TypeError:
        raise ValueError("is encrypted. Decrypt it with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise ValueError("is not an Ed25519 private key in PEM. Make one with `openssl genpkey -algorithm ed25519`")
    return key


def public_keys(pem: str) -> list[Ed25519PublicKey]:
    blocks = re.findall(rb"(?s)-----BEGIN .*?-----END [^-]*-----", pem.encode(errors="replace"))
    try:
        keys = [load_pem_public_key(block) for block in blocks]
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    accepted = [key for key in keys if isinstance(key, Ed25519PublicKey)]
    if not keys or len(accepted) < len(keys):
        raise ValueError("is not an Ed25519 public key in PEM. `openssl pkey -pubout` gives that of a private key")
    return accepted
