"""A model as people name it, against a stand-in for the Hub's download."""

import shutil

import pytest

from tests.support.models import HYBRID
from twinkv_common.errors import StartupError
from twinkv_server import hub
from twinkv_server.model_files import ModelFiles


@pytest.fixture
def downloads(monkeypatch):
    asked = []

    def download(model_id, revision, allow_patterns):
        asked.append((model_id, revision))
        return str(HYBRID)

    monkeypatch.setattr(hub, "snapshot_download", download)
    return asked


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("org/model", None),
        ("org/model/", None),
        ("org/model@v1.0", "v1.0"),
        ("org/model@refs/pr/3", "refs/pr/3"),
        ("hf://org/model@v1.0", "v1.0"),
        ("hf.co/org/model", None),
        ("https://huggingface.co/org/model", None),
        ("https://huggingface.co/org/model.git", None),
        ("https://huggingface.co/org/model?library=mlx", None),
        ("https://huggingface.co/org/model/tree/v1.0/", "v1.0"),
    ],
)
def test_the_config_and_the_weights_come_from_the_named_revision(downloads, source, revision):
    files = ModelFiles.find(source)
    files.weights()
    assert files.name == "org/model" and downloads == [("org/model", revision)] * 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://huggingface.co/datasets/org/model", "is a dataset"),
        ("https://huggingface.co/org/model/tree/main/4bit", "only a part of a repository"),
        ("https://example.invalid/org/model", "neither a folder nor a Hub id or URL"),
        ("models/org/model", "neither a folder"),
        ("~no-such-user/model", "no user's home"),
        ("/" + "x" * 300, "not a folder"),
    ],
)
def test_what_is_no_model_is_refused_with_no_download(downloads, source, cause):
    with pytest.raises(StartupError, match=cause):
        ModelFiles.find(source)
    assert not downloads


def test_a_folder_wins_over_a_hub_name(downloads, tmp_path, monkeypatch):
    shutil.copytree(HYBRID, tmp_path / "org" / "model@v1")
    monkeypatch.chdir(tmp_path)
    assert ModelFiles.find("org/model@v1").name == "model@v1" and not downloads
