"""`/dashboard.json`: one server's rows or a cluster's, with what is derived from all of them."""

from collections import defaultdict
from statistics import median
from typing import Any

from starlette.responses import JSONResponse, Response

Row = dict[str, Any]


def state_response(state: dict[str, Any]) -> Response:
    turns = [turn for conversation in state["conversations"] for turn in conversation]
    derived = {"summary": _summary(turns), "titles": _titles([*turns, *state["live"]])}
    return JSONResponse(state | derived, headers={"cache-control": "no-store"})


def _summary(turns: list[Row]) -> dict[str, float | None]:
    cached = sum(turn["cached"] for turn in turns)
    prefilled = sum(turn["prefilled"] for turn in turns)
    return {
        "first_token_seconds": _median(turns, "first_token_seconds"),
        "tokens_per_second": _median(turns, "tokens_per_second"),
        "reused_share": cached / (cached + prefilled) if turns else None,
    }


def _median(turns: list[Row], field: str) -> float | None:
    values: list[float] = [turn[field] for turn in turns if turn[field] is not None]
    return median(values) if values else None


def _titles(requests: list[Row]) -> dict[str, str]:
    """Each conversation takes the title of its main request.

    An agent sends side requests under its conversation's id: a check of its quota, a call for a
    summary, a subagent. The main one offers the most tools, and among equals it is the longest.
    """
    by_conversation: defaultdict[str, list[Row]] = defaultdict(list)
    for request in requests:
        by_conversation[request["conversation"]].append(request)
    return {
        conversation: max(own, key=lambda row: (row["tools"], row["prompt_tokens"]))["title"]
        for conversation, own in by_conversation.items()
    }
