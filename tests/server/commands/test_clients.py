"""`twinkv chat` and `twinkv launch`, as commands."""

import json
import os
import socket
import subprocess
import sys
import tomllib

import pytest

from tests.support.serving import COMMAND

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, check=False, **options
    )


def test_chat_shows_each_turns_reuse_and_survives_a_refusal(fake):
    fake.say("Fine.\x1b[2J")
    lines = f"One\n{'word ' * 3000}\nTwo\n"
    out = run("chat", "--url", fake.url, "--system", "Be a terminal.", input=lines).stdout
    assert out.count("Fine.") == 2 and "\x1b" not in out
    assert "maximum context length" in out
    assert "exact-prefix" in out.splitlines()[-2] and "/s" in out.splitlines()[-2]
    assert "One" in fake.context() and "word" not in fake.context()


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode", "kilo"])
def test_launch_passes_the_servers_facts_and_writes_nothing(fake, tmp_path, agent):
    program = tmp_path / agent
    program.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "print(json.dumps([sys.argv, dict(os.environ)]))\nsys.exit(7)"
    )
    program.chmod(0o755)
    env = os.environ | {"PATH": str(tmp_path), "HOME": str(tmp_path), "ANTHROPIC_API_KEY": "mine"}
    result = run(
        "launch", "--url", f"{fake.url}/v1/", agent, "--help", "a $b; c", env=env, cwd=tmp_path
    )
    arguments, env = json.loads(result.stdout)
    assert (result.returncode, arguments[-2:], list(tmp_path.iterdir())) == (
        7,
        ["--help", "a $b; c"],
        [program],
    )
    if agent == "claude":
        assert "ANTHROPIC_API_KEY" not in env
        told = (
            f"{env['ANTHROPIC_BASE_URL']}/v1",
            env["ANTHROPIC_MODEL"],
            int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]),
        )
    elif agent == "codex":
        config = tomllib.loads("\n".join(arguments[2:-2:2]))
        told = (
            config["model_providers"]["twinkv"]["base_url"],
            config["model"],
            config["model_context_window"],
        )
    else:
        provider = json.loads(env[f"{agent.upper()}_CONFIG_CONTENT"])["provider"]["twinkv"]
        [(name, model)] = provider["models"].items()
        told = provider["options"]["baseURL"], name, model["limit"]["context"]
    assert told == (f"{fake.url}/v1", MODEL, 2048)


def test_a_missing_agent_or_server_is_one_line(tmp_path):
    [line] = run("launch", "codex", env=os.environ | {"PATH": str(tmp_path)}).stderr.splitlines()
    assert "npm install -g @openai/codex" in line
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        [line] = run(
            "chat", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}"
        ).stderr.splitlines()
    assert "start `twinkv serve`" in line
