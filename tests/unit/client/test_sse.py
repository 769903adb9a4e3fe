import pytest

from cellq import EventsLost, Unavailable
from cellq.transports.sse import read_pages

pytestmark = pytest.mark.anyio

STREAM = (
    ': start 4 0\n\n: start 5 9\n\nid: 5\ndata: {"a":\ndata: "\u2028: deleted"}\n\n'
    ": keep-alive\n\nid: 6\r\ndata: 2\r\n\r\n: deleted\n\n"
).encode()


async def chunks(data, size):
    for at in range(0, len(data), size):
        yield data[at : at + size]


@pytest.mark.parametrize("size", [1, 7, len(STREAM)])
async def test_a_stream_reads_the_same_however_it_is_cut(size):
    pages = [page async for page in read_pages(chunks(STREAM, size))]
    assert [event for page in pages for event in page.events] == ['{"a":\n"\u2028: deleted"}'.encode(), b"2"]
    assert (pages[-1].start, pages[-1].incarnation) == (4, 9)


async def test_a_stream_that_breaks_off_gives_no_half_event():
    pages = read_pages(chunks(b": start 0 1\n\ndata: 12\n", 100))
    assert (await anext(pages)).events == []
    with pytest.raises(Unavailable):
        await anext(pages)


async def test_a_stream_names_the_event_that_it_starts_after_and_ends_with_a_loss():
    text = b"id: 4:a%3Ab\n: start 4 9\n\nid: 5\ndata: 1\n\nid: 5:c\n\nid: 5:c\n: lost\n\n"
    pages = read_pages(chunks(text, 100))
    page = await anext(pages)
    assert (page.start_id, page.events) == ("a:b", [b"1"])
    with pytest.raises(EventsLost):
        await anext(pages)
