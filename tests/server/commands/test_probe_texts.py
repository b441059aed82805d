"""A probe's texts, as people write them."""

import json

import pytest

from tests.support.models import HYBRID
from twinkv_common.errors import StartupError
from twinkv_server.commands.probe.texts import Texts


def load_with(folder, **fields):
    texts = json.loads((HYBRID / "probe.json").read_text())
    texts["casts"][0][0] |= fields
    (folder / "probe.json").write_text(json.dumps(texts))
    return Texts.load(None, folder)


@pytest.mark.parametrize("field", ["animal", "name", "colour", "friend"])
@pytest.mark.parametrize("blank", ["", " \t"])
def test_a_blank_fact_is_refused(tmp_path, field, blank):
    with pytest.raises(StartupError, match=rf"\.{field}"):
        load_with(tmp_path, **{field: blank})


def test_a_fact_is_found_without_the_spaces_around_it(tmp_path):
    marker = load_with(tmp_path, name=" Zed ").casts[0][0]
    assert marker.facts_in("Zed.") == 1
