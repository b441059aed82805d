"""One `/metrics` and one dashboard, from the bodies of the replicas' own, by replica number."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response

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


def merged_state(bodies: Mapping[int, bytes]) -> Response:
    """A conversation that has moved has its turns on several replicas, and is joined again."""
    live = []
    gauges = Counter[str]()
    conversations: defaultdict[str, list[Any]] = defaultdict(list)
    for number, body in bodies.items():
        state = json.loads(body)
        gauges.update(state["gauges"])
        live += [request | {"replica": number} for request in state["live"]]
        for turns in state["conversations"]:
            for turn in turns:
                conversations[turn["conversation"]].append(turn | {"replica": number})
    for turns in conversations.values():
        turns.sort(key=lambda turn: turn["at"])
    newest_first = sorted(conversations.values(), key=lambda turns: turns[-1]["at"], reverse=True)
    # The other fields are the same on every replica, so the last one's are used.
    merged = state | {
        "live": live,
        "conversations": newest_first[:_MAX_CONVERSATIONS],
        "gauges": gauges,
    }
    return JSONResponse(merged, headers={"cache-control": "no-store"})
