from hypothesis import given, settings
from hypothesis import strategies as st

from cellq_core import positions

stream_ids = st.tuples(st.integers(0, 2**43 - 1), st.integers(0, 2**20 - 1))


@settings(derandomize=True, deadline=None, database=None)
@given(stream_ids, stream_ids)
def test_positions_keep_the_order_and_the_time_of_stream_ids(one, other):
    position = positions.position_of(b"%d-%d" % one)
    assert (position < positions.position_of(b"%d-%d" % other)) == (one < other)
    assert positions.stream_id_of(position) == f"{one[0]}-{one[1]}"
    assert positions.ms_of(position) == one[0]
    assert positions.position_at(one[0]) <= position < positions.position_at(one[0] + 1) <= 2**63


def test_times_are_rfc_3339_in_utc_with_milliseconds():
    assert positions.rfc3339(0) == "1970-01-01T00:00:00.000Z"
    assert positions.rfc3339(1_700_000_000_007) == "2023-11-14T22:13:20.007Z"
