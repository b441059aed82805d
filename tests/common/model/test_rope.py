"""RoPE's frequencies and gain, against mlx-lm's, and which options the disk cache tells apart."""

import numpy as np
import pytest
from mlx_lm.models.rope_utils import initialize_rope

from twinkv_common.model.rope import Rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def ours(scaling, **more):
    config = {"max_position_embeddings": 1024, "rope_theta": 500.0, "rope_scaling": scaling}
    return Rope.from_config(config | more, head_dim=16)


@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        YARN | {"mscale": 0.7},
        YARN | {"mscale_all_dim": 0.7},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    ],
)
def test_frequencies_and_gain_are_those_of_mlx_lm(scaling):
    theirs = initialize_rope(16, 500.0, traditional=False, scaling_config=scaling)
    np.testing.assert_allclose(ours(scaling).frequencies, 1 / np.array(theirs._freqs), rtol=1e-5)
    assert ours(scaling).gain == pytest.approx(getattr(theirs, "mscale", 1))


def test_the_attn_factor_of_deepseeks_qwen3_cancels_the_gain():
    assert ours(YARN | {"attn_factor": 0.8782488562869419}).gain == pytest.approx(1)


def test_only_an_option_that_changes_the_states_changes_their_key_on_disk():
    idle = [
        ours(None, rope_traditional=False),
        ours(YARN),
        ours(YARN | {"mscale": 1.0, "mscale_all_dim": 0, "llama_4_scaling_beta": 0}),
        ours(YARN | {"attention_factor": 1.5, "mscale": 0.7}),
    ]
    assert {rope.disk_key for rope in idle} == {""}
    active = [
        ours(None, rope_traditional=True),
        ours(YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}),
        ours(YARN | {"attn_factor": 0.9}),
        ours(YARN | {"llama_4_scaling_beta": 0.1}),
    ]
    assert all(rope.disk_key for rope in active)
