"""2,000 requests from 16 clients on the hybrid, with hang-ups, bad requests and little room."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.models import HYBRID
from tests.support.processes import process
from tests.support.serving import serving
from tests.support.soak import CHAT, converse


@pytest.mark.slow
def test_a_soak(cache):
    tight = ("--cache-memory", "1.2MiB", "--disk-cache", "8MiB")
    outcomes, conversations, resident = Counter(), [], []
    with process(cache, HYBRID, "jax", *tight) as server, ThreadPoolExecutor(16) as pool:
        for quarter in range(4):
            seeds = range(16 * quarter, 16 * quarter + 16)
            for counts, kept in pool.map(converse, [server.url] * 16, seeds, [32] * 16):
                outcomes.update(counts)
                conversations += kept
            resident.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
    print(json.dumps({str(k): v for k, v in outcomes.items()}), "resident MiB:", resident)
    assert set(outcomes) == {200, 400, "hung up", "restored"} and outcomes["restored"]
    assert "Traceback" not in server.log.read_text()
    assert resident[-1] < 1.05 * resident[1]
    # Another conversation's state would show in the logprobs of a run alone, with room to spare.
    with serving(HYBRID, "--backend", "jax") as alone, httpx.Client(base_url=alone.url) as client:
        for body, served in (turn for turns in conversations for turn in turns):
            expected = client.post(CHAT, json=body).json()["choices"][0]["logprobs"]["content"]
            assert [(t["token"], pytest.approx(t["logprob"], abs=1e-3)) for t in expected] == [
                (t["token"], t["logprob"]) for t in served
            ]
