"""One `/metrics` and one dashboard, from the bodies of the replicas' own, by replica number."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import Response

from ..web.dashboard.state import Row, state_response

_MAX_CONVERSATIONS = 100


class _FixedCollector(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def merged_metrics(bodies: Mapping[int, bytes]) -> Response:
    merged: dict[str, Metric] = {}
    for number, body in bodies.items():
        for family in text_string_to_metric_families(body.decode()):
            family.samples = [
                sample._replace(labels=sample.labels | {"replica": str(number)})
                for sample in family.samples
            ]
            if family.name in merged:
                merged[family.name].samples += family.samples
            else:
                merged[family.name] = family
    text = generate_latest(_FixedCollector(merged.values()))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def merged_state(
    bodies: Mapping[int, bytes], replicas: int, gateway_unserved: Mapping[str, Any]
) -> Response:
    """`gateway_unserved` has the requests that no replica can tell of."""
    states = {number: json.loads(body) for number, body in bodies.items()}
    unserved = [*gateway_unserved["unserved"], *_rows(states, "unserved")]
    unserved_totals = Counter[str](gateway_unserved["unserved_totals"])
    gauges = Counter[str]()
    for state in states.values():
        unserved_totals.update(state["unserved_totals"])
        gauges.update(state["gauges"])
    gauges["step_seconds"] = max(state["gauges"]["step_seconds"] for state in states.values())
    down = [{"replica": n, "status": "down"} for n in range(replicas) if n not in states]
    merged = {
        "live": _rows(states, "live"),
        "conversations": _conversations(states),
        "gauges": gauges,
        "health": sorted([*_rows(states, "health"), *down], key=lambda row: row["replica"]),
        "unserved": sorted(unserved, key=lambda row: row["at"], reverse=True),
        "unserved_totals": unserved_totals,
    }
    # The model and its facts are the same on every replica.
    first, *_ = states.values()
    return state_response(first | merged)


def _rows(states: Mapping[int, Any], field: str) -> list[Row]:
    return [row | {"replica": number} for number, state in states.items() for row in state[field]]


def _conversations(states: Mapping[int, Any]) -> list[list[Row]]:
    """A conversation that has moved has its turns on several replicas, and is joined again."""
    conversations: defaultdict[str, list[Row]] = defaultdict(list)
    for number, state in states.items():
        for turns in state["conversations"]:
            for turn in turns:
                conversations[turn["conversation"]].append(turn | {"replica": number})
    for turns in conversations.values():
        turns.sort(key=lambda turn: turn["at"])
    newest_first = sorted(conversations.values(), key=lambda turns: turns[-1]["at"], reverse=True)
    return newest_first[:_MAX_CONVERSATIONS]
