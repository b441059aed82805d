"""The build of the CPU kernels: free of warnings, and never stale."""

import os
import shutil
import subprocess

import pytest

from twinkv_jax.kernels.cpu import build

pytestmark = pytest.mark.slow
COMPILER = os.environ.get("CXX") or "c++"


def test_the_kernels_build_with_no_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", f"{COMPILER} -Werror")
    try:
        library = build.build(tmp_path)
    except subprocess.CalledProcessError as error:
        pytest.fail(error.stderr)
    assert list(tmp_path.iterdir()) == [library]


def test_a_change_to_any_source_or_option_names_another_library(tmp_path, monkeypatch):
    sources = tmp_path / "sources"
    shutil.copytree(build.SOURCE_FOLDER, sources, ignore=shutil.ignore_patterns("*.py", "__*"))
    names = [build.library_name()]
    monkeypatch.setattr(build, "SOURCE_FOLDER", sources)
    assert build.library_name() == names[0]
    for file in sources.iterdir():
        file.write_text(file.read_text() + "\n")
        names.append(build.library_name())
    monkeypatch.setenv("CXX", f"{COMPILER} -fno-unroll-loops")  # which defines no macro
    names.append(build.library_name())
    assert len(set(names)) == len(names) > 3
