"""However the command is ended, it saves what it has, and says one line at the most."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.models import HYBRID
from tests.support.processes import process
from tests.support.serving import COMMAND, command, reply_of, serving, user, wait_for
from tests.support.turns import GO
from twinkv_server.cluster import launcher
from twinkv_server.commands.cli import main

DISK = ("--disk-cache", "1GiB")

# As a C extension does, this turns whatever is raised during an import into an ImportError.
CTRL_C_IN_AN_IMPORT = """
import runpy, signal, sys

class Interrupt:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("initialization failed")

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupt())
runpy.run_module("twinkv_server", run_name="__main__")
"""


def test_sighup_drains_and_saves_though_it_comes_twice(cache):
    with process(cache, HYBRID, "mlx", *DISK) as server:
        stream = server.chat(user("Hello."), max_tokens=200, logit_bias={"3": -100}, stream=True)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "stopping" in server.log.read_text() or server.process.poll())
        server.process.send_signal(signal.SIGHUP)
        chunks = list(stream)
        assert chunks[-1].usage.completion_tokens == 200 and server.process.wait(30) == 0
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    with serving(HYBRID, "--backend", "mlx", *DISK) as server:
        reply = {"role": "assistant", "content": text}
        assert server.chat(user("Hello."), reply, GO, max_tokens=1).twinkv["restored"] > 200


def test_sighup_stays_ignored_under_nohup(tmp_path):
    arguments = ["nohup", *COMMAND, "serve", HYBRID, "--backend", "mlx"]
    with command(arguments, tmp_path / "log") as server:
        server.chat(GO, max_tokens=1)
        server.process.send_signal(signal.SIGHUP)
        assert reply_of(server.chat(user("Thank you.")))["content"] == "You are welcome."
        assert "stopping" not in server.log.read_text()


@pytest.mark.parametrize("module", ["click", "uvicorn", "jax"])
def test_ctrl_c_during_an_import_exits_quietly(cache, module):
    script = CTRL_C_IN_AN_IMPORT.format(module=module)
    arguments = [sys.executable, "-c", script, "serve", HYBRID, "--backend", "jax", "--port", "0"]
    result = subprocess.run(arguments, capture_output=True, timeout=60, check=False)
    assert (result.returncode, result.stderr) == (130, b"")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("word", ["--help", "cache"])
def test_a_closed_stdout_gives_one_line(cache, word, unbuffered):
    read_end, write_end = os.pipe()
    os.close(read_end)
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    result = subprocess.run(
        [*COMMAND, word], stdout=write_end, stderr=subprocess.PIPE, text=True, env=env, check=False
    )
    os.close(write_end)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("twinkv: ") and "Broken pipe" in line


@pytest.mark.parametrize("variable", ["TWINKV_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_cache_folder_in_nobodys_home(monkeypatch, variable):
    monkeypatch.delenv("TWINKV_CACHE_DIR", raising=False)
    monkeypatch.setenv(variable, "~no-such-user/x")
    with pytest.raises(SystemExit, match="~no-such-user, which is no user's home"):
        main(["cache"])


@pytest.mark.parametrize("step", ["init", "cluster_resources"])
def test_a_ray_time_out_gives_one_line(monkeypatch, step):
    def time_out(*arguments, **options):
        raise Exception("The node timed out.\nMore follows.")

    ray = SimpleNamespace(init=lambda *_, **__: None, shutdown=lambda: None, serve=None)
    setattr(ray, step, time_out)
    monkeypatch.setattr(launcher, "_import_ray", lambda: ray)
    monkeypatch.setattr(launcher, "_set_ray_variables", lambda is_local: None)
    with pytest.raises(SystemExit) as stop:
        main(["serve", str(HYBRID), "--replicas", "2", "--port", "0"])
    [line] = stop.value.code.splitlines()
    assert "did not start (The node timed out.)" in line
