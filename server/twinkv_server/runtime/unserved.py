"""The latest requests that got no whole reply, for the dashboard."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any, Literal, get_args

from twinkv_common.errors import RequestError

UnservedOutcome = Literal["refused", "cancelled", "failed"]

HUNG_UP = "the client hung up"

_SHOWN = 10  # of each outcome, so that a flood of refusals cannot push a failure out
_REASON_CHARACTERS = 300  # an error may quote the request


class Unserved:
    """Each tenant's rows and totals. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: defaultdict[tuple[str, str], deque[dict[str, Any]]] = defaultdict(
            lambda: deque(maxlen=_SHOWN)
        )
        self._totals = Counter[tuple[str, str]]()

    def add(
        self, tenant: str, outcome: UnservedOutcome, reason: str, details: Mapping[str, Any]
    ) -> None:
        """`details` is the request's live row, or its `path` if it never had one."""
        row = {**details, "outcome": outcome, "reason": _shortened(reason), "at": time.time()}
        with self._lock:
            self._rows[tenant, outcome].append(row)
            self._totals[tenant, outcome] += 1

    def add_refusal(self, tenant: str, path: str, error: Exception) -> None:
        """An error with no status of its own says that the server is unavailable."""
        status = error.status if isinstance(error, RequestError) else 503
        self.add(tenant, "refused", str(error), {"path": _shortened(path), "status": status})

    def state(self, tenant: str) -> dict[str, Any]:
        outcomes = get_args(UnservedOutcome)
        with self._lock:
            rows = [row for outcome in outcomes for row in self._rows[tenant, outcome]]
            totals = {outcome: self._totals[tenant, outcome] for outcome in outcomes}
        rows.sort(key=lambda row: row["at"], reverse=True)
        return {"unserved": rows, "unserved_totals": totals}


def _shortened(text: str) -> str:
    if len(text) <= _REASON_CHARACTERS:
        return text
    return text[: _REASON_CHARACTERS - 1] + "…"
