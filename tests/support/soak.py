"""A client of the soak: short conversations, with hang-ups and bad requests among them."""

import random
from collections import Counter

import httpx

from tests.support.bodies import SEEDS, mutated
from tests.support.serving import user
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
