import secrets

import pytest

from tests.families import FAMILIES
from tests.models import SMOLLM2
from tests.serving import scripted
from twinkv_server.model import Model
from twinkv_server.model_files import ModelFiles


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
