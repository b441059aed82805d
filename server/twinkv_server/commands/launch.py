"""`twinkv launch`: starts an agent against a server, through its flags and environment alone."""

import json
import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from twinkv_common.errors import StartupError

from .client import Remote

_PATIENCE_MS = 3_600_000  # a cold prefill of a long context can take many minutes


class Setup(NamedTuple):
    arguments: list[str]
    environment: dict[str, str | None]  # None removes a variable


def launch(flags: Namespace) -> None:
    package, configure = AGENTS[flags.agent]
    if not (program := shutil.which(flags.agent)):
        raise StartupError(
            f"{flags.agent} is not on PATH: install it with `npm install -g {package}`"
        )
    setup = configure(Remote.at(flags.url, flags.api_key))
    environment = {k: v for k, v in {**os.environ, **setup.environment}.items() if v is not None}
    os.execve(program, [flags.agent, *setup.arguments, *flags.arguments], environment)


def _reply_limit(remote: Remote) -> int:
    """Agents set this much of the context aside."""
    return min(remote.ctx // 4, 32_000)


def _claude(remote: Remote) -> Setup:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU")]
    variables = {
        "ANTHROPIC_BASE_URL": remote.url,
        "ANTHROPIC_AUTH_TOKEN": remote.key or "twinkv",
        **dict.fromkeys(["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers], remote.model),
        **dict.fromkeys(
            [f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")], "0"
        ),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(remote.ctx),
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(remote.ctx),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_reply_limit(remote)),
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_PATIENCE_MS),
    }
    # The `env` of the user's settings would win over the environment, but not over this flag.
    # A real key stays out of it, since other users can read a command line.
    public = {k: v for k, v in variables.items() if not (remote.key and k.endswith("AUTH_TOKEN"))}
    return Setup(
        ["--settings", json.dumps({"env": public})], {**variables, "ANTHROPIC_API_KEY": None}
    )


def _codex(remote: Remote) -> Setup:
    settings = {
        "model": remote.model,
        "model_provider": "twinkv",
        "model_providers.twinkv.name": "twinkv",
        "model_providers.twinkv.base_url": f"{remote.url}/v1",
        "model_providers.twinkv.wire_api": "responses",
        "model_context_window": remote.ctx,
        "model_auto_compact_token_limit": remote.ctx - _reply_limit(remote),
    }
    if remote.key:
        settings["model_providers.twinkv.env_key"] = "TWINKV_API_KEY"
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    return Setup(
        [word for pair in pairs for word in ("-c", pair)], {"TWINKV_API_KEY": remote.key or None}
    )


def _opencode(variable: str, remote: Remote) -> Setup:
    """Kilo is built on OpenCode, and takes the same settings."""
    model = {
        "name": remote.model,
        "limit": {"context": remote.ctx, "output": _reply_limit(remote)},
        "tool_call": True,
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "twinkv",
        "options": {
            "baseURL": f"{remote.url}/v1",
            "apiKey": remote.key or "twinkv",
            "timeout": False,
        },
        "models": {remote.model: model},
    }
    name = f"twinkv/{remote.model}"
    return Setup(
        [],
        {
            variable: json.dumps(
                {"provider": {"twinkv": provider}, "model": name, "small_model": name}
            )
        },
    )


AGENTS: dict[str, tuple[str, Callable[[Remote], Setup]]] = {  # with its npm package
    "claude": ("@anthropic-ai/claude-code", _claude),
    "codex": ("@openai/codex", _codex),
    "opencode": ("opencode-ai", partial(_opencode, "OPENCODE_CONFIG_CONTENT")),
    "kilo": ("@kilocode/cli", partial(_opencode, "KILO_CONFIG_CONTENT")),
}
