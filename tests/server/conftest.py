import secrets

import pytest

from tests.support.families import FAMILIES
from tests.support.models import CACHE_DIR, SMOLLM2
from tests.support.serving import scripted
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime.model import Model


@pytest.fixture(scope="module")
def fake_server():
    with scripted("--ctx", 2048, "--transient-tag", "note") as server:
        yield server


@pytest.fixture
def fake(fake_server):
    fake_server.say("Fine.")
    return fake_server


@pytest.fixture
def own():
    """Options that keep a test's conversation apart from the others on its server."""
    return {"prompt_cache_key": secrets.token_hex(8)}


@pytest.fixture(scope="session")
def smollm2():
    return Model.load(ModelFiles.find(SMOLLM2))


@pytest.fixture(scope="module")
def qwen_server(tmp_path_factory):
    family = FAMILIES["qwen3_5_think"]
    with scripted("--ctx", 4096, model=family.model(tmp_path_factory.mktemp("qwen"))) as server:
        yield server


@pytest.fixture
def qwen(qwen_server):
    """Qwen3.5's template, which opens a thought unless thinking is off."""
    qwen_server.say("Hmm.\n</think>\n\nFine.")
    return qwen_server


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    (CACHE_DIR / "jax").mkdir(parents=True, exist_ok=True)
    (folder / "jax").symlink_to(CACHE_DIR / "jax")
    monkeypatch.setenv("TWINKV_CACHE_DIR", str(folder))
    return folder
