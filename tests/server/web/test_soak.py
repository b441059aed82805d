"""2,000 requests from 16 clients on the hybrid, with hang-ups, bad requests and little room."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.bodies import SEEDS, mutated
from tests.support.models import HYBRID
from tests.support.processes import process
from tests.support.serving import serving, user
from tests.support.turns import reminded

CHAT = "/v1/chat/completions"
WORDS = ["Hello.", "Thank you.", "Go on."]
ASK = {"max_tokens": 3, "temperature": 0, "logprobs": True}


def converse(url, seed, requests):
    """Returns the count of each outcome, and some conversations with what they were answered."""
    rng, outcomes, kept, turns = random.Random(seed), Counter(), [], []
    with httpx.Client(base_url=url, timeout=120) as client:
        for number in range(requests):
            turns = turns * (len(turns) < 4)
            text = " ".join(rng.choices(WORDS, k=rng.randint(3, 12)))
            history = [m for t, r in turns for m in (user(t), {"role": "assistant", "content": r})]
            messages = [*history, reminded(text, rng.choice(WORDS))]
            if not turns:
                sent, own = [], f"{seed}-{number}"
            body, kind = {"messages": messages, "prompt_cache_key": own, **ASK}, rng.random()
            if kind < 0.1:
                path = rng.choice(list(SEEDS))
                short = {"max_tokens": 2, "max_output_tokens": 2}
                status = client.post(path, content=mutated(rng, SEEDS[path] | short)).status_code
            elif kind < 0.2:
                with client.stream(
                    "POST", CHAT, json=body | {"stream": True, "max_tokens": 200}
                ) as answer:
                    status = "hung up" if answer.status_code == 200 else answer.status_code
                turns = []
            else:
                answer = client.post(CHAT, json=body)
                status, [choice] = answer.status_code, answer.json()["choices"]
                turns.append((text, choice["message"]["content"]))
                sent.append((body, choice["logprobs"]["content"]))
                kept += [sent] * (len(sent) == 1)
                outcomes["restored"] += bool(answer.json()["twinkv"]["restored"])
            outcomes[status] += 1
    return outcomes, kept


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
