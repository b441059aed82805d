"""What a crash or a full disk leaves of JAX's files is made again, once."""

import subprocess
import sys

import pytest

from twinkv_jax.kernels.cpu import build

DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:64] + bytes(len(data) - 64),
}

COMPILE = """
import sys, pathlib, jax, numpy
from twinkv_jax.device import keep_compiled_programs
keep_compiled_programs(pathlib.Path(sys.argv[1]))
for n in range(3):
    print(jax.jit(lambda x: x + n)(numpy.int32(1)))
"""


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_torn_kernel_library_is_built_again(tmp_path, monkeypatch, damage):
    (tmp_path / "kernels.cc").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(build, "SOURCE_FOLDER", tmp_path)
    folder = tmp_path / "jax"
    folder.mkdir()
    library = build.build(folder)
    library.write_bytes(DAMAGE[damage](library.read_bytes()))

    library = build.build(folder)
    call = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).answer())"
    assert subprocess.run([sys.executable, "-c", call, library], check=False).returncode == 42
    inode = library.stat().st_ino
    assert build.build(folder).stat().st_ino == inode and list(folder.iterdir()) == [library]


def test_a_torn_program_is_compiled_once_more(tmp_path):
    def start():
        arguments = [sys.executable, "-c", COMPILE, tmp_path]
        result = subprocess.run(arguments, capture_output=True, text=True, check=True)
        assert result.stdout.split() == ["1", "2", "3"]
        return result.stderr

    start()
    for path, damage in zip(tmp_path.iterdir(), DAMAGE.values(), strict=True):
        path.write_bytes(damage(path.read_bytes()))
    recovery = start()
    afterwards = start()
    assert "Error reading" not in afterwards and "is damaged" not in afterwards
    assert recovery.count("is damaged") == 3
