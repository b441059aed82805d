"""One `/metrics` and one dashboard, from those of the replicas."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response


class _Families(dict[str, Metric], Collector):
    def collect(self) -> Iterable[Metric]:
        return self.values()


def merged_metrics(answers: Mapping[int, bytes]) -> Response:
    families = _Families()
    for number, text in answers.items():
        for family in text_string_to_metric_families(text.decode()):
            own = [s._replace(labels=s.labels | {"replica": str(number)}) for s in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += own
    return Response(generate_latest(families), media_type=CONTENT_TYPE_LATEST)


def merged_state(answers: Mapping[int, bytes]) -> Response:
    live, gauges = [], Counter[str]()
    conversations: defaultdict[str, list[Any]] = defaultdict(list)
    for number, text in answers.items():
        state = json.loads(text)
        gauges.update(state["gauges"])
        live += [one | {"replica": number} for one in state["live"]]
        for turn in (turn for turns in state["conversations"] for turn in turns):
            conversations[turn["conversation"]].append(turn | {"replica": number})
    in_order = (sorted(turns, key=lambda turn: turn["at"]) for turns in conversations.values())
    newest = sorted(in_order, key=lambda turns: -turns[-1]["at"])[:100]
    merged = state | {"live": live, "conversations": newest, "gauges": gauges}
    return JSONResponse(merged, headers={"cache-control": "no-store"})
