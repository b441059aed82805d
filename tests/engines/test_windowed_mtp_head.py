"""DeepSeek V4's MTP head, against drafts that `golden/make_mtp.py` made from transformers' layers.

The head's layer has a window, which neither a draft nor a rejected token may leave a mark on.
"""

from functools import cache

import pytest
from safetensors.numpy import load_file

from tests.support.engine_checks import record_programs
from tests.support.models import BACKENDS, FIXTURES, RAW, feed, load_engine, source_of
from twinkv_common.engine import FROM_HEAD, Row, run_step

pytestmark = pytest.mark.slow

HEAD = FIXTURES / "golden" / "deepseek_v4_head.safetensors"
GOLDEN = load_file(FIXTURES / "golden" / "deepseek_v4_drafts.safetensors")
TOKENS = GOLDEN["tokens"].tolist()
DRAFTS = dict(zip(GOLDEN["lengths"].tolist(), GOLDEN["drafts"].tolist(), strict=True))
FIRST = 33  # every prefill then has one padded shape, and so one program


@cache
def _engine(backend):
    return load_engine(backend, source_of("deepseek_v4"), mtp=True, more_files=[HEAD])[0]


def started(backend, lengths):
    """An engine whose lanes have computed so many of the tokens, and their sequences."""
    engine = _engine(backend)
    engine.reset()
    sequences = [engine.open(None, 0, 128) for _ in lengths]
    for lane, length in enumerate(lengths):
        engine.start(lane, sequences[lane], None, RAW, [], [])
        feed(engine, lane, TOKENS[:length])
    return engine, sequences


def assert_drafts(engine, lengths):
    drafts = engine.draft({lane: TOKENS[length] for lane, length in enumerate(lengths)})
    assert drafts == {lane: DRAFTS[length] for lane, length in enumerate(lengths)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_drafts_as_the_reference_does_at_every_step(backend):
    lengths = [FIRST, FIRST + 5]
    engine, _ = started(backend, lengths)
    while max(lengths) in DRAFTS:
        assert_drafts(engine, lengths)
        run_step(engine, [Row(lane, [TOKENS[length]], True) for lane, length in enumerate(lengths)])
        lengths = [length + 1 for length in lengths]


@pytest.mark.parametrize("backend", BACKENDS)
def test_rejected_tokens_leave_no_mark_on_the_head(backend):
    lengths = [FIRST, FIRST + 1]
    engine, _ = started(backend, lengths)
    for _ in range(8):
        rows = [
            Row(0, [TOKENS[lengths[0]], FROM_HEAD], True, drafted=1),
            Row(1, [TOKENS[lengths[1]], *[FROM_HEAD] * 3], True, drafted=3),
        ]
        run_step(engine, rows)
        engine.commit({0: 1, 1: 1})
        lengths = [length + 1 for length in lengths]
        assert_drafts(engine, lengths)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_head_resumes_from_a_checkpoint(backend):
    engine, [sequence, _] = started(backend, [FIRST, FIRST + 9])
    checkpoint = engine.checkpoint(0)
    run_step(engine, [Row(0, [TOKENS[FIRST]], True), Row(1, [0], True)])
    engine.start(1, engine.open(sequence, FIRST, 128), checkpoint, RAW, [], [])
    assert_drafts(engine, [FIRST + 1, FIRST])


def test_a_draft_that_is_queued_behind_a_check_sees_the_tokens_that_are_kept(monkeypatch):
    engine, _ = started("hopper-steps", [FIRST])
    length = FIRST
    assert_drafts(engine, [length])
    calls = record_programs(monkeypatch)
    for kept in [1, 3, 2] * 3:
        # The masks force the golden's tokens as samples, so the draft fails where it leaves them.
        right = TOKENS[length : length + kept]
        wrong = [(token + 1) % 64 for token in TOKENS[length + kept : length + 4]]
        masks = [(1 << token).to_bytes(8, "little") for token in TOKENS[length + 1 : length + 5]]
        [samples] = run_step(engine, [Row(0, right + wrong, True, drafted=3)], {0: masks})
        assert len(samples) == kept
        engine.commit({0: kept})
        length += kept
        assert_drafts(engine, [length])
    assert "draft" not in {name for name, _ in calls}
