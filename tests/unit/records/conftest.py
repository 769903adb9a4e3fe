from tests.unit.cell.conftest import cell, world

__all__ = ["cell", "world"]
