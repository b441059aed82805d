"""Messages and checks that the tests over HTTP share."""

import pytest

from tests.support.serving import user

GO = user("Go on.")


def reminded(text, note):
    return user(f"{text}\n<system-reminder>{note}</system-reminder>")


def logprobs(response):
    return [
        (token.token, pytest.approx(token.logprob, abs=1e-3))
        for token in response.choices[0].logprobs.content
    ]


def forget_states(server):
    """Fail one request in the engine, which empties the cache and spares the ledger."""

    def fail_once(rows):
        del server.engine.launch
        raise RuntimeError("on purpose")

    server.engine.launch = fail_once
    with pytest.raises(Exception, match="failed in the engine"):
        server.chat(GO)
