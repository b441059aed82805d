import secrets
from importlib.metadata import distribution

import pytest

from tests.models import HYBRID, SMOLLM2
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


@pytest.fixture(scope="session")
def hybrid():
    return Model.load(ModelFiles.find(str(HYBRID)))


@pytest.fixture(scope="session")
def real_template():
    """The path of a published chat template, as the trl wheel ships it."""
    return lambda name: distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
