"""Ways to spoil bytes, for property tests."""

from hypothesis import strategies as st


@st.composite
def mutated(draw, data, insertions=None):
    """`data` with up to three stretches replaced, favouring its ends, where headers and checksums are."""
    result = data
    for _ in range(draw(st.integers(1, 3))):
        size = len(result)
        start = draw(st.integers(0, min(size, 160)) | st.integers(0, size) | st.integers(max(size - 48, 0), size))
        new = draw(st.binary(max_size=8) if insertions is None else insertions)
        result = result[:start] + new + result[start + draw(st.sampled_from([len(new), len(new), 0, 1, 40, size])) :]
    return result
