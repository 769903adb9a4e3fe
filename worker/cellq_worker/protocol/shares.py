"""Whose writes a shard refuses, once it carries all that it may.

A workspace may use what the others leave, but only its share counts against them. So a full shard refuses
the workspaces that are over their share, and the rest only when they would fill it by themselves.
"""

from collections import Counter
from collections.abc import Callable

from cellq_worker.protocol.ledger import DEAD_LETTERS, Ledger
from cellq_worker.protocol.pacing import Pacing


class Shares:
    def __init__(
        self, ledger: Ledger, pacing: Pacing, share: float, workspace_of: Callable[[str], str]
    ) -> None:
        self._ledger, self._pacing, self._share, self._workspace_of = ledger, pacing, share, workspace_of

    def refused(self) -> tuple[bool, list[str]]:
        """Whether all writes are refused; and if not, the workspaces whose writes are."""
        ledger, pacing = self._ledger, self._pacing
        if not pacing.is_full:
            return False, []
        sizes, cells = Counter[str](), Counter[str]()
        for name, account in ledger.accounts.items():
            if account.workspace is None:
                account.workspace = "" if name == DEAD_LETTERS else self._workspace_of(name)
            sizes[account.workspace] += account.size_bytes
            cells[account.workspace] += 1
        crowding: set[str] = set()
        for used, total, bound in (
            (sizes, ledger.carried_bytes, pacing.limit_bytes),
            (cells, len(ledger.accounts) - 1, pacing.most_cells),
        ):
            if total >= bound:
                if sum(min(each, self._share * bound) for each in used.values()) >= bound:
                    return True, []
                crowding.update(workspace for workspace, each in used.items() if each >= self._share * bound)
        # Dead letters are nobody's, so nobody else can be refused for them.
        return "" in crowding, sorted(crowding)
