"""The `twinkv` command: what it says when it starts, and when it cannot."""

import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.models import CACHE_DIR, HYBRID, SMOLLM2
from tests.support.serving import COMMAND, command, reply_of, scripted, user
from twinkv_server.commands.cli import main
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime.model import Model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HYBRID, tmp_path / "model")


@pytest.fixture
def refusal(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setenv("TWINKV_CACHE_DIR", str(CACHE_DIR))
        with pytest.raises(SystemExit) as stop:
            main(["serve", "--port", "0", *map(str, arguments)])
        [line] = (capsys.readouterr().err if stop.value.code == 2 else stop.value.code).splitlines()
        return line

    return run


@pytest.mark.slow
def test_it_serves_from_a_lone_sentencepiece_file_and_logs_each_request(folder, tmp_path):
    (folder / "tokenizer.json").unlink()
    with command([*COMMAND, "serve", folder], tmp_path / "log") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert reply_of(server.chat(user("Thank you.")))["content"] == "You are welcome."
    log = server.log.read_text()
    assert "backend " in log and "context 512 tokens" in log
    assert "request 1: miss, cached 0, prefilled " in log
    assert "Thank you" not in log and "Traceback" not in log


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", '{"model_type": "gpt2"}', "'gpt2' is not supported by the jax engine"),
        ("config.json", '{"model_type": "llama"}', "lacks 'num_hidden_layers'"),
        (
            "config.json",
            '{"model_type": "llama", "quantization": {"bits": 7}}',
            "7-bit quantisation",
        ),
        *(
            ("config.json", json.dumps({"model_type": "llama", "quantization_config": given}), name)
            for name, given in {
                "FP8 quantisation in e5m2": {"quant_method": "fp8", "fmt": "e5m2"},
                "AWQ quantisation in the gemv": {"quant_method": "awq", "version": "GEMV"},
                "3-bit GPTQ": {"quant_method": "gptq", "bits": 3},
                "8-bit MLX mxfp4": {"mode": "mxfp4", "bits": 8},
            }.items()
        ),
        ("model.safetensors", None, "lacks model.safetensors"),
        ("model.safetensors", "cut short", "damaged"),
        ("tokenizer.json", "{}", "damaged"),
        ("generation_config.json", '{"top_p": 7}', "top_p is 7"),
    ],
)
def test_a_bad_model_folder(refusal, folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    assert cause in refusal(folder)


def test_an_index_whose_shards_are_missing_with_no_others_in_their_place(refusal, folder):
    (folder / "model.safetensors").rename(folder / "part-1")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part-2"}}')
    assert "lacks part-2" in refusal(folder)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./nowhere"], "not a folder"),
        ([HYBRID, "--ctx", "513"], "at most 512"),
        ([HYBRID, "--cache-memory", "1KiB"], "raise --cache-memory"),
        ([HYBRID, "--chat-template", "nowhere.jinja"], "nowhere.jinja"),
        ([HYBRID, "--context-shift", "slide"], "use rebuild"),
        ([SMOLLM2, "--speculate", "mtp"], "MLX conversions drop it"),
        ([HYBRID, "--mtp-head", "nowhere"], "nowhere is missing"),
        ([HYBRID, "--tensor-parallel", "3"], "does not divide the model's 4 query heads"),
        (["--history", "fuzzy"], "one of live, exact"),
        (["--transient-tag", "<note>"], "bare name"),
        (["--parallel", "0"], "--parallel"),
        (["--cache-memory", "lots"], "not a size"),
    ],
)
def test_a_bad_flag(refusal, arguments, cause):
    assert cause in refusal(*arguments)


def test_an_unknown_choice_of_kernels(refusal, monkeypatch):
    monkeypatch.setenv("TWINKV_KERNELS", "triton")
    assert "TWINKV_KERNELS is 'triton': use one of auto, xla" in refusal(HYBRID, "--backend", "jax")


def test_a_busy_port(refusal):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "another --port" in refusal(HYBRID, "--port", busy.getsockname()[1])


@pytest.mark.parametrize("backend", ["jax", "mlx"])
def test_an_engine_that_is_not_installed(backend):
    script = f"import sys; sys.modules['{backend}'] = None; import twinkv_server.__main__"
    arguments = [sys.executable, "-c", script, "serve", HYBRID, "--backend", backend, "--port", "0"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and f"[{backend}] extra" in line


def test_sampling_defaults_come_from_the_model(folder):
    assert Model.load(ModelFiles.find(str(folder))).sampling.temperature == 0
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [1, 3]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = Model.load(ModelFiles.find(str(folder)))
    assert (model.sampling.temperature, model.sampling.top_k, model.stop_tokens) == (
        0.6,
        20,
        {1, 3},
    )


@pytest.mark.parametrize("settings", [None, {"eos_token_id": 3}])
def test_sampling_defaults_come_from_the_family_if_the_model_has_none(folder, settings):
    path = folder / "generation_config.json"
    path.unlink()
    if settings:
        path.write_text(json.dumps(settings))
    sampling = Model.load(ModelFiles.find(str(folder))).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (1, 20, 0.95)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_of_ones_own(tmp_path, encoding):
    path = tmp_path / "own.jinja"
    path.write_bytes(
        "{% for m in messages %}\r\né{{ m.content }}\r\n{% endfor %}\r\n".encode(encoding)
    )
    with scripted("--chat-template", path) as server:
        server.chat(user("Hi"))
        assert server.context() == "éHi\n"


@pytest.mark.parametrize(
    ("flags", "code", "said"), [([], 0, "fits: "), (["--cache-memory", "9TiB"], 1, "is free")]
)
def test_doctor_says_whether_a_model_fits(flags, code, said, capsys, monkeypatch):
    monkeypatch.setenv("TWINKV_CACHE_DIR", str(CACHE_DIR))
    with pytest.raises(SystemExit) as stop:
        main(["doctor", str(HYBRID), *flags])
    out = capsys.readouterr().out
    assert stop.value.code == code and out.count(said) == 2 and "\nmlx " in out
    of_mlx = "formats: MLX affine, MLX mxfp4, MLX nvfp4, MLX mxfp8"
    of_mlx += ", FP8 with power-of-two scales, FP8 scaled by row or matrix"
    assert f"{of_mlx}, FP8, AWQ, " in out and f"{of_mlx}\n" in out


def test_doctor_says_what_to_install():
    script = (
        "import sys; sys.modules['jax'] = sys.modules['mlx'] = None; import twinkv_server.__main__"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "doctor"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "'.[jax]'" in result.stdout and "'.[mlx]'" in result.stdout


def test_a_server_that_loses_a_rank_stops_and_says_so(tmp_path):
    arguments = [*COMMAND, "serve", HYBRID, "--backend", "mlx", "--tensor-parallel", "2"]
    with command(arguments, tmp_path / "log") as server:
        assert reply_of(server.chat(user("Thank you.")))["content"] == "You are welcome."
        with server.chat(user("Go on."), stream=True, logit_bias={"3": -100}):
            [rank] = psutil.Process(server.process.pid).children()
            rank.kill()
            assert server.process.wait(30) == 1
    assert "rank 1 has ended" in server.log.read_text()
