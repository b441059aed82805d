"""What `make`, `doctor` and start-up make of a card and its driver, from a fake `nvidia-smi`."""

import os
import subprocess
import sys

import pytest

from tests.support.models import CACHE_DIR, ROOT
from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import Device
from twinkv_server import nvidia
from twinkv_server.commands.cli import main
from twinkv_server.runtime.backends import select_backend

H100 = "NVIDIA H100 80GB HBM3, 580.65.06, 9.0"
H100_ON_550 = "NVIDIA H100 80GB HBM3, 550.54.15, 9.0"
V100 = "Tesla V100-SXM2-32GB, 580.65.06, 7.0"
T4 = "Tesla T4, 580.65.06, 7.5"
M10 = "Tesla M10, 580.65.06, 5.0"
A100_ON_470 = "NVIDIA A100-SXM4-80GB, 470.82.01"
BROKEN = "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."
# As drivers before 510 do, it refuses to be asked for a compute capability that it does not have.
SCRIPT = """#!/bin/sh
case "$1 {says}" in
    *compute_cap*470.*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2;;
esac
echo '{says}'
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what `nvidia-smi` says, which CUDA build is installed, and what JAX then finds."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("TWINKV_CACHE_DIR", str(CACHE_DIR))
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set_up(says, cuda=None, finds="cpu"):
        def find_device(free_bytes):
            if finds == "error":
                raise RuntimeError("Unable to initialize backend 'cuda'")
            name = "the CPU" if finds == "cpu" else says.partition(",")[0]
            return Device(finds, name, free_bytes)

        (tmp_path / "nvidia-smi").write_text(SCRIPT.format(says=says))
        (tmp_path / "nvidia-smi").chmod(0o755)
        plugins = {f"jax_cuda{cuda}_plugin": True}
        monkeypatch.setattr(nvidia, "find_spec", plugins.get)
        monkeypatch.setattr("twinkv_jax.device.find_device", find_device)

    return set_up


@pytest.mark.parametrize(
    ("says", "serve", "dev"),
    [
        (H100, ".[cuda]", ".[all,cuda]"),
        (T4, ".[cuda]", ".[all,cuda]"),
        (H100_ON_550, ".[cuda12]", ".[all,cuda12]"),
        (f"{H100}\n{V100}", ".[cuda12]", ".[all,cuda12]"),
        (f"{M10}\n{H100}", ".[cuda]", ".[all,cuda]"),
        (A100_ON_470, ".", ".[all]"),
        (BROKEN, ".[cuda]", ".[all,cuda]"),
    ],
)
def test_make_installs_the_extra_that_suits(machine, says, serve, dev):
    machine(says)
    # With -S, Python sees no installed package, as on a first run.
    make = ["make", "--dry-run", "--always-make", f"PYTHON={sys.executable} -S", "serve", "lint"]
    commands = subprocess.check_output(make, cwd=ROOT, text=True)
    assert f"--editable '{serve}'\n" in commands and f"--editable '{dev}' --group" in commands


@pytest.mark.parametrize(
    ("says", "cuda", "cause", "fix"),
    [
        (H100, None, "for the CPU only, so the NVIDIA H100 80GB HBM3 is idle", "'.[cuda]'"),
        (H100_ON_550, None, "for the CPU only", "'.[cuda12]'"),
        (H100_ON_550, 13, "driver 550.54.15, and CUDA 13 needs 580", "'.[cuda12]'"),
        (V100, 13, "V100-SXM2-32GB has compute capability 7.0", "'.[cuda12]'"),
        (A100_ON_470, 12, "driver 470.82.01, and CUDA 12 needs 525", "update the driver"),
        (M10, None, "Tesla M10 has compute capability 5.0", "a newer card"),
        (BROKEN, 13, "could not communicate", "reinstall the driver"),
    ],
)
def test_an_idle_gpu_is_named_in_one_line_with_the_fix(
    machine, capsys, caplog, says, cuda, cause, fix
):
    machine(says, cuda)
    with pytest.raises(SystemExit):
        main(["doctor", "--backend", "jax"])
    [line] = [line.strip() for line in capsys.readouterr().out.splitlines() if cause in line]
    assert fix in line

    with pytest.raises(SystemExit, match="not a folder"):
        main(["serve", "./nowhere", "--backend", "jax", "--port", "0"])
    assert line in caplog.messages

    machine(says, cuda, finds="error")
    with pytest.raises(SystemExit) as stop:
        main(["serve", "--backend", "jax", "--port", "0"])
    assert stop.value.code == f"twinkv: {line}"


def test_a_card_that_opens_but_is_too_old_for_the_build_is_refused(machine):
    machine(V100, cuda=13, finds="cuda")
    with pytest.raises(StartupError, match=r"needs 7.5 \(Turing\) or later: install '.\[cuda12\]'"):
        select_backend("jax", CACHE_DIR)


@pytest.mark.parametrize(("says", "cuda"), [(H100, 13), (H100, 12), (V100, 12), (H100_ON_550, 13)])
def test_nothing_is_said_of_a_gpu_that_works(machine, says, cuda):
    machine(says, cuda, finds="cuda")
    assert select_backend("jax", CACHE_DIR).warning is None


def test_nothing_is_said_to_one_who_asks_for_the_cpu(machine, monkeypatch):
    machine(H100)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert select_backend("jax", CACHE_DIR).warning is None
