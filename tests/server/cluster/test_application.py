"""The `args` of a Serve config, as people write them in YAML. No Ray is started."""

from pathlib import Path

import pytest

from twinkv_common.errors import StartupError
from twinkv_server.cluster import application


@pytest.mark.parametrize(
    "serve",
    [
        "--ctx 32k --backend JAX --replicas 2 --chat-template ~/t.jinja\n",
        ["--ctx", "32k", "--backend", "JAX", "--replicas", 2, "--chat-template", "~/t.jinja"],
    ],
)
def test_args_take_what_the_command_takes(monkeypatch, serve):
    given = []
    monkeypatch.setattr(
        application, "deployments", lambda settings, gpus: given.extend([settings, gpus]) or []
    )
    application.build({"serve": serve, "gpus": "2"})
    settings, gpus = given
    assert (settings.ctx, settings.backend, settings.replicas, gpus) == (32768, "jax", 2, 2)
    assert settings.chat_template == Path.home() / "t.jinja"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"serve": "--disk-cache 20"}, "--disk-cache: '20' would be bytes"),
        ({"serve": "--api-key 'sesame"}, "No closing quotation"),
        ({"serve": {"ctx": 9}}, "not a line or a list"),
        ({"gpus": 0.5}, "whole number"),
        ({"gpus": "two"}, "whole number"),
    ],
)
def test_bad_args_name_their_cause(arguments, cause):
    with pytest.raises(StartupError, match=cause):
        application.build(arguments)
