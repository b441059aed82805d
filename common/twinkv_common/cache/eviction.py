"""The order in which cached states are evicted."""

from enum import IntEnum
from typing import NamedTuple

from .nodes import Node

# A short first request may be a title or the start of a chat. It counts as some turns older than
# it is, and ages several times as fast, so it goes before live conversations but after dead ones.
_ONE_OFF_EXTRA_AGE = 64
_ONE_OFF_AGEING = 4


class Tier(IntEnum):
    SUPERSEDED = 0
    CURRENT = 1


class EvictionKey(NamedTuple):
    """The lowest goes first. On one path that is the deepest node, so it shrinks from its end."""

    tier: Tier
    last_used: int
    negated_depth: int


def eviction_key(node: Node, now: int) -> EvictionKey:
    checkpoint = node.checkpoint
    if checkpoint and node.sequence is None and not checkpoint.milestone:
        tier = Tier.SUPERSEDED if checkpoint.superseded else Tier.CURRENT
        return EvictionKey(tier, checkpoint.last_used, -node.end)
    if node.sequence is not None and not node.lasting:
        age = _ONE_OFF_AGEING * (now - node.last_used + _ONE_OFF_EXTRA_AGE)
        return EvictionKey(Tier.CURRENT, now - age, -node.end)
    return EvictionKey(Tier.CURRENT, node.last_used, -node.end)
