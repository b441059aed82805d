"""The disk tier with real weights, over restarts and between engines."""

import json
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.disk import checkpoint_ends
from tests.support.models import BACKENDS, FIXTURES, HYBRID, source_of
from tests.support.processes import process
from tests.support.serving import COMMAND, command, reply_of, serving, system, user, wait_for
from tests.support.turns import GO, logprobs, reminded
from twinkv_server.commands.cli import main

ON = ("--disk-cache", "1GiB")
SAMPLE = FIXTURES / "disk-v1"


def first_turn(server, text="Hello."):
    """Returns the next request, which has lost its reminder."""
    opening = system("You are a careful agent, and answer in few words.")
    reply = reply_of(server.chat(opening, reminded(text, "Be brief."), max_tokens=4))
    return [opening, user(text), reply, GO]


def next_turn(server, request):
    return server.chat(*request, max_tokens=4, logprobs=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["tiny-hybrid", "smollm2"])
def test_after_a_kill_the_next_turn_is_warm_on_either_engine(cache, name, backend):
    flags = ("--dtype", "float32", "--cache-memory", "64MiB")
    with process(cache, source_of(name), backend, *flags, *ON) as server:
        request = first_turn(server)
        time.sleep(5)  # the promise
        server.process.kill()
    with serving(source_of(name), "--backend", backend, "--ctx", 512, *flags) as server:
        unbroken = next_turn(server, first_turn(server))
    shutil.copytree(cache / "states", cache / "as killed")
    for other in BACKENDS:
        with serving(source_of(name), "--backend", other, "--ctx", 512, *flags, *ON) as server:
            resumed = next_turn(server, request)
        report = resumed.twinkv
        assert (report["match"], report["hidden"]) == ("visible-prefix", unbroken.twinkv["hidden"])
        assert report["prefilled"] <= 20 and report["restored"] == report["cached"]
        assert logprobs(resumed) == logprobs(unbroken) != []
        shutil.rmtree(cache / "states")
        shutil.copytree(cache / "as killed", cache / "states")


@pytest.mark.parametrize("backend", ["mlx", pytest.param("jax", marks=pytest.mark.slow)])
def test_an_amended_context_is_amended_again_after_a_restart(cache, backend):
    def head(day):
        return system(f"You are a careful agent.\nToday is day {day}.")

    def talk(server, days, history):
        for day in days:
            response = server.chat(head(day), *history, GO, max_tokens=4, logprobs=True)
            history = [*history, GO, reply_of(response)]
        return response, history

    flags = ("--backend", backend, "--dtype", "float32", "--amend-threshold", 0)
    with serving(HYBRID, *flags, *ON) as server:
        second, history = talk(server, [1, 2], [])
    with serving(HYBRID, *flags, *ON) as server:
        resumed, _ = talk(server, [3], history)
    with serving(HYBRID, *flags) as server:
        unbroken, _ = talk(server, [1, 2, 3], [])
    assert (
        resumed.twinkv["amended"] == unbroken.twinkv["amended"] == 2 * second.twinkv["amended"] > 0
    )
    assert resumed.twinkv["restored"] == unbroken.twinkv["cached"]
    assert logprobs(resumed) == logprobs(unbroken) != []


def test_sigterm_finishes_the_reply_in_flight_and_saves(cache):
    with process(cache, HYBRID, "mlx", *ON) as server:
        long = {"max_tokens": 60, "logit_bias": {"3": -100}, "stream": True}
        stream = server.chat(reminded("Hello.", "Be brief."), **long)
        server.process.send_signal(signal.SIGTERM)
        chunks = list(stream)
        assert chunks[-1].usage.completion_tokens == 60 and server.process.wait(30) == 0
    reply = {
        "role": "assistant",
        "content": "".join(c.choices[0].delta.content or "" for c in chunks),
    }
    with serving(HYBRID, "--backend", "mlx", *ON) as server:
        assert next_turn(server, [user("Hello."), reply, GO]).twinkv["restored"] > 60


def test_a_second_signal_ends_the_requests_with_an_error(cache):
    with process(cache, HYBRID, "mlx", *ON) as server:
        stream = server.chat(GO, max_tokens=490, logit_bias={"3": -100}, stream=True)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "stopping" in server.log.read_text())
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
        assert server.process.wait(30) == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("change", ["nothing", "weights", "template", "tokenizer", "precision"])
def test_entries_are_bound_to_the_model(cache, tmp_path, change):
    folder, flags = shutil.copytree(HYBRID, tmp_path / "model"), ["--backend", "mlx", *ON]
    with serving(folder, *flags) as server:
        request = first_turn(server)
    if change == "weights":
        weights = load_file(folder / "model.safetensors")
        weights["model.language_model.norm.weight"][0] += 0.01
        save_file(weights, folder / "model.safetensors")
    elif change == "template":
        source = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        (folder / "chat_template.jinja").write_text(source + "{# the same text #}")
    elif change == "tokenizer":
        (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text() + "\n")
    with serving(folder, *flags, *["--quantize", "8"] * (change == "precision")) as server:
        assert bool(next_turn(server, request).twinkv["cached"]) == (change == "nothing")


def test_two_running_servers_share_a_folder(cache):
    flags = (HYBRID, "--backend", "mlx", *ON)
    with serving(*flags) as one, serving(*flags) as other:
        first = one.chat(reminded("Hello.", "Be brief."), max_tokens=4)
        wait_for(lambda: any(end >= first.usage.prompt_tokens for end in checkpoint_ends(cache)))
        report = next_turn(other, [user("Hello."), reply_of(first), GO]).twinkv
        assert report["hidden"] and report["prefilled"] <= 20


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_folder_stored_in_version_1_still_opens(cache, backend):
    """The sample is never to be made again: a later format must read it, or migrate it."""
    shutil.copytree(SAMPLE / "states", cache / "states")
    known = json.loads((SAMPLE / "next-turn.json").read_text())
    with serving(HYBRID, "--backend", backend, "--dtype", "float32", *ON) as server:
        resumed = next_turn(server, known["messages"])
    assert {key: resumed.twinkv[key] for key in known["report"]} == known["report"]
    assert logprobs(resumed) == list(map(tuple, known["logprobs"]))


def test_the_cache_command_lists_prunes_and_clears(cache, capsys):
    shutil.copytree(SAMPLE / "states", cache / "states", copy_function=shutil.copy)

    def run(*arguments):
        main(["cache", *arguments])
        return capsys.readouterr().out, len(list(cache.glob("states/*/*/*")))

    listing, count = run()
    assert "model (float32, mtp)" in listing and f"{count} files" in listing
    assert run("prune", "--older-than", "1")[1] == count
    assert 0 < run("prune", "--disk-cache", "64KiB")[1] < count
    assert run("clear")[1] == 0 and (cache / "jax").exists()


def test_a_folder_that_cannot_be_made_only_turns_saving_off(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TWINKV_CACHE_DIR", str(tmp_path / "file"))
    with serving(HYBRID, "--backend", "mlx", *ON) as server:
        assert next_turn(server, first_turn(server)).twinkv["match"] == "visible-prefix"
    assert "is now off" in caplog.text


SLOW_WRITES = """
import os, runpy, time
def slowly(*paths, replace=os.replace):
    time.sleep(0.01)
    replace(*paths)
os.replace = slowly
runpy.run_module("twinkv_server")
"""


@pytest.mark.slow
def test_fifty_kills_in_saving_never_give_a_wrong_reply(cache):
    """Writes are slowed, so that a kill falls among them. Each start resumes the last task."""
    rng, words = random.Random(0), ["Hello.", "Thank you.", "Go on."]
    arguments = [COMMAND[0], "-c", SLOW_WRITES, "serve", HYBRID, "--backend", "mlx", *ON]
    request, restored, torn = None, [], 0
    with serving(HYBRID, "--backend", "mlx") as reference, ThreadPoolExecutor(1) as pool:
        for _ in range(51):
            text = " ".join(rng.choices(words, k=rng.randrange(20, 90)))
            cold = pool.submit(lambda text: next_turn(reference, first_turn(reference, text)), text)
            with command(
                arguments, cache.parent / "log", env={"TWINKV_CACHE_DIR": str(cache)}
            ) as server:
                if request:
                    resumed = next_turn(server, request[0])
                    assert logprobs(resumed) == logprobs(request[1])
                    restored.append(resumed.twinkv["prefilled"] <= 20)
                request, before = (
                    (first_turn(server, text), cold.result()),
                    set(cache.rglob("kv-*")),
                )
                wait_for(lambda before=before: set(cache.rglob("kv-*")) - before)
                time.sleep(rng.uniform(0, 0.08))  # a save is up to six files
                server.process.kill()
            torn = len(list(cache.rglob("*.tmp")))
    assert torn > 10 and 0 < sum(restored) < 50
