"""Whole models through Hopper's path, against transformers. With no GPU, in the interpreter."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.kernel_models import CASES, FIRST_RECORDED, TOKENS, save
from tests.support.models import FIXTURES, RAW, feed, load_engine
from twinkv_common.engine import Row, run_step

pytestmark = pytest.mark.slow

GOLDEN = load_file(FIXTURES / "golden" / "kernel-models.safetensors")


def logits_from_every_kind_of_step(engine):
    """Those of the recorded tokens, in order."""
    for lane in (0, 1):
        engine.start(lane, engine.open(None, 0, 256), None, RAW, [], [])
    feed(engine, 0, TOKENS[:70])
    logits = [feed(engine, 0, TOKENS[70 : FIRST_RECORDED + 1])]
    rest = TOKENS[FIRST_RECORDED + 1 :]
    logits.append(feed(engine, 0, rest[:1]))

    # The masks make the draft right up to its last token, which must leave no trace.
    masks = [(1 << token).to_bytes(8, "little") for token in rest[2:6]]
    draft = [*rest[2:5], (rest[5] + 1) % 64]
    masks.append(masks[-1])
    [checked] = run_step(engine, [Row(0, [rest[1], *draft], True, drafted=4)], {0: masks})
    engine.commit({0: len(checked)})
    logits += [sample.logits for sample in checked]

    [riding], _ = run_step(engine, [Row(0, rest[5:6], True), Row(1, TOKENS[:20], False)])
    [batched], _ = run_step(engine, [Row(0, rest[6:7], True), Row(1, [1], True)])
    return np.array([*logits, riding.logits, batched.logits])


@pytest.mark.parametrize(("model", "weights"), CASES)
def test_logits_stray_about_as_far_as_in_transformers(
    model, weights, tmp_path, monkeypatch, caplog
):
    if jax.default_backend() == "cpu":
        monkeypatch.setenv("TWINKV_KERNELS", "interpret")
    engine, _ = load_engine("jax", save(model, weights, tmp_path), "bfloat16", cache_bytes=1 << 24)
    assert "failed its trial" not in caplog.text
    ours = logits_from_every_kind_of_step(engine)
    error = np.abs(ours - GOLDEN[f"{model} {weights}"][: len(ours)]).max()
    assert len(ours) == 8
    assert error < 2 * GOLDEN[f"{model} {weights} bfloat16_error"]
