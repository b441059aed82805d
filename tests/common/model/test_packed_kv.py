"""Which states `--kv-bits 8` packs."""

import pytest

from tests.support.configs import CONFIG_DEEPSEEK_V4_FLASH, CONFIG_GEMMA4_26B
from twinkv_common.errors import StartupError
from twinkv_common.model.families import read_config
from twinkv_common.model.packed_kv import with_packed_kv


def test_heads_of_512_are_packed_and_windows_are_not():
    spec = read_config(CONFIG_GEMMA4_26B)
    packed = with_packed_kv(spec)
    # Five layers have two heads of keys and of values, with a scale and a bias for each 64 bytes.
    assert packed.token_bytes(2) == 5 * 2 * 2 * (512 + 8 * 2 * 2)
    assert packed.checkpoint_bytes(2) == spec.checkpoint_bytes(2)


def test_a_model_whose_rows_it_cannot_pack_is_refused():
    with pytest.raises(StartupError, match="--kv-bits 8 packs only full attention"):
        with_packed_kv(read_config(CONFIG_DEEPSEEK_V4_FLASH))
