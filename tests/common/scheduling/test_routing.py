from collections import Counter

from bench.cluster_simulation import generated_traces, simulate
from twinkv_common.scheduling.routing import Router

KEYS = [str(n).encode() for n in range(2000)]


def homes(router):
    placed = []
    for key in KEYS:
        placed.append(router.place(key))
        router.done(placed[-1].replica)
    return placed


def test_conversations_spread_and_only_those_of_a_dead_replica_move():
    before = homes(router := Router(8, 4))
    assert max(Counter(before).values()) < 1.15 * len(KEYS) / 8
    router.up.remove(3)
    for old, new in zip(before, during := homes(router), strict=True):
        assert new == old if old.replica != 3 else "replica 3, which is down" in new.moved
    router.up.add(3)
    assert [p.replica for p in homes(router)] == [p.replica for p in during]


def test_a_new_router_with_one_more_replica_keeps_most_homes():
    same = sum(a == b for a, b in zip(homes(Router(8, 4)), homes(Router(9, 4)), strict=True))
    assert same > 0.7 * len(KEYS)


def test_a_request_queues_at_home_before_it_spills():
    router = Router(2, 2)
    *queued, spilled = (router.place(b"a") for _ in range(7))
    assert len(set(queued)) == 1
    assert spilled.replica != queued[0].replica and "long queue" in spilled.moved


def test_a_pinned_request_goes_to_its_holder_and_none_up_is_none():
    router = Router(3, 1)
    assert {router.place(key, pinned=2).replica for key in KEYS[:9]} == {2}
    router.up.clear()
    assert router.place(b"a", pinned=2) is None


def test_a_small_simulation_is_warm_where_round_robin_is_not():
    traces = generated_traces(150)
    ours, round_robin = (simulate(traces, 4, affinity).totals for affinity in (True, False))
    assert ours.ratio < 1.01 and round_robin.ratio > 2
