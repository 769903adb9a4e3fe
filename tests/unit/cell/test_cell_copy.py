"""A cell's own file, as a reader gets it."""

from cellq_core.api.cells import Create, Delete, Reopen
from cellq_core.api.transfer import ReadFile


def test_it_has_no_byte_of_the_description_of_a_cell_in_the_trash(world):
    """A row that splits a page leaves the bytes of the earlier rows behind. So these about fill one."""
    leaks = []
    for length in range(3000, 4000, 100):
        cell = world.cell()
        cell.write(Create(name="secret".ljust(length), caller_id="ada"))
        # With many receipts, the header's last row is the key that their sweep has got to.
        for number in range(100):
            cell.write(Reopen(), f"{number:0200}")
        cell.reopen()
        cell.write(Delete())
        cell.write(Create(caller_id="bob"))
        if b"secret" in cell.raw(ReadFile()):
            leaks.append(length)
    assert leaks == []
