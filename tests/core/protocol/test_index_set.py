"""Sets of indices as bitmaps."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg.protocol.index_set import IndexSet


@settings(deadline=None, derandomize=True)
@given(st.lists(st.booleans(), max_size=70))
def test_index_set_matches_little_endian_packed_bits(flags):
    indices = [index for index, is_member in enumerate(flags) if is_member]
    members = IndexSet.of(reversed(indices), len(flags))
    assert members.bitmap == np.packbits(np.array(flags, bool), bitorder="little").tobytes()
    assert list(members) == indices
    assert len(members) == len(indices)
