import hashlib

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import as_a_new_process, entry_files, numbered
from support.mutations import mutated

from jitcache.artifacts.artifact import Artifact, entry_of
from jitcache.artifacts.audit import audit
from jitcache.cache.entry import DamagedError, unpack

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8), lambda inner: st.lists(inner, max_size=3)
)


@pytest.fixture
def entry():
    return entry_of(numbered(1).compile(89))


def test_every_changed_byte_is_noticed(entry):
    data = entry.pack()
    assert unpack(data, entry.key) == entry
    for position in range(len(data)):
        with pytest.raises(DamagedError):
            unpack(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :], entry.key)


@settings(max_examples=60)
@given(st.data())
def test_no_mutation_on_disk_gives_a_crash_or_a_wrong_cubin(entry, cache, data):
    (path,) = entry_files(cache)
    path.write_bytes(data.draw(mutated(entry.pack())))
    as_a_new_process()
    assert numbered(1).compile(89).cubin == entry.blobs[0]
    assert path.read_bytes() == entry.pack()


@settings(max_examples=500)
@given(st.data())
def test_a_mutation_behind_a_right_checksum_gives_no_crash(entry, data):
    body = data.draw(mutated(entry.pack()[:-32]))
    try:
        checked = audit(body + hashlib.sha256(body).digest())
    except DamagedError:
        return
    assert checked.key.request == entry.key.request


@settings(max_examples=300)
@given(st.data())
def test_metadata_of_any_shape_gives_no_crash(entry, data):
    field, value = data.draw(st.sampled_from(sorted(entry.metadata))), data.draw(JSON)
    assume(value != entry.metadata[field])
    try:
        checked = audit(entry._replace(metadata=entry.metadata | {field: value}).pack())
    except DamagedError:
        return
    assert str(Artifact(checked, "").signature) == "(int* out)"
    assert field in ("name", "nvrtc", "target", "wanted", "symbol") or (field, value) == ("elements", [])
