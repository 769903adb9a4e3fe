"""No cell's contents fail a search of other cells."""

from cellq import Client


def test_a_text_that_grows_when_folded_is_searched_like_any_other(stack, name):
    with Client(stack.url) as client:
        client.cell(f"{name}/plain").append("note", name)
        client.cell(f"{name}/grows").append("note", "\ufdfa" * 5_000_000 + f" {name} \ud800")
        hits = client.search(name)
        assert (sorted(hit.cell_id[-5:] for hit in hits), hits.unread_cells) == (["grows", "plain"], ())
        assert len(client.search("الله", id_prefix=name)) == 1
        client.cell(f"{name}/grows").delete(now=True)
