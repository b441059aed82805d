"""A process that ran the MLX engine on a thread ends cleanly."""

import subprocess
import sys

import pytest

from tests.support.models import ROOT

SCRIPT = """
import threading
from tests.support.models import cold, load_engine, source_of

def run():
    engine, _ = load_engine("mlx", source_of("gpt_oss"))
    cold(engine, [1, 2, 3])
    engine.close()

thread = threading.Thread(target=run)
thread.start()
thread.join()
"""


@pytest.mark.slow
def test_an_exit_right_after_the_device_threads_does_not_abort():
    """The fault is a race, which is lost about every other time."""
    for _ in range(6):
        subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, check=True)
