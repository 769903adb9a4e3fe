from cellq import Branch
from cellq_ops.rendering import tree


def test_side_branches_hang_off_the_largest():
    parents = {1: 0, 2: 1, 3: 2, 4: 2, 5: 4, 6: 5}
    assert list(tree(parents, [Branch("x", 3, True), Branch("y", 6, False)], [])) == [
        "* 1..2 (2 events)",
        "|\\_ * 3  branch x (active)",
        "* 4..6 (3 events)  branch y",
    ]


def test_an_empty_cell_has_its_one_branch():
    assert list(tree({}, [Branch("x", 0, True)], [])) == ["* start  branch x (active)"]


def test_thousands_of_rewinds_give_a_narrow_tree():
    parents = {n: n - 2 if n % 2 == 0 else n - 1 for n in range(1, 6001)}
    lines = list(tree(parents, [], []))
    assert len(lines) == 6001
    assert max(map(len, lines)) < 20
