"""An engine whose state is a hash of the tokens it consumed, so any desynchronisation shows.

Its KV is a list of tokens, which can be cut anywhere. Its recurrent part is a running hash, which
cannot rewind. A token is sampled from both, as on a real hybrid.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import count

from twinkv_common.engine import CacheFullError, Sample
from twinkv_common.sizing import Limits

CHECKPOINT_BYTES = 20  # a token takes 1


def fold(state, token):
    return (state * 1_000_003 + token + 1) % (2**61 - 1)


def digest(tokens):
    return reduce(fold, tokens, 0)


def fake_limits(recurrent, ctx=400, lanes=3, chunk=16, cache_bytes=1000):
    return Limits(
        ctx, lanes, chunk, "float32", cache_bytes, cache_bytes, CHECKPOINT_BYTES * recurrent
    )


@dataclass
class FakeSequence:
    hashes: list  # of each prefix, the empty one included
    capacity: int

    @property
    def length(self):
        return len(self.hashes) - 1


@dataclass
class FakeLane:
    sequence: int
    recurrent: int
    prompt: list
    drawn: int


class FakeEngine:
    def __init__(self, limits, pick=lambda state, lane: 10 + state % 26):
        self.limits, self.pick = limits, pick
        self.fail_in = None  # raise at that many more calls
        self.computed = self.copied_tokens = 0
        self._handles = count()
        self.reset()

    def reset(self):
        self.sequences, self.checkpoints, self.lanes = {}, {}, {}
        self.broken = False

    def warm_up(self):
        assert not self.used_bytes()

    def open(self, source, length, capacity):
        self._call(capacity)
        hashes = [0] if source is None else self.sequences[source].hashes[: length + 1]
        assert len(hashes) == length + 1
        self.copied_tokens += length
        self.sequences[handle := next(self._handles)] = FakeSequence(hashes, capacity)
        return handle

    def reserve(self, sequence, capacity):
        held = self.sequences[sequence]
        self._call(capacity - held.capacity)
        held.capacity = max(capacity, held.capacity)

    def trim(self, sequence, length):
        self._call()
        held = self.sequences[sequence]
        assert length <= held.length
        del held.hashes[length + 1 :]
        held.capacity = length

    def checkpoint(self, lane):
        assert self.limits.recurrent
        self._call(CHECKPOINT_BYTES)
        self.checkpoints[handle := next(self._handles)] = self.lanes[lane].recurrent
        return handle

    def release(self, handle):
        self._call()
        del (self.checkpoints if handle in self.checkpoints else self.sequences)[handle]

    def start(self, lane, sequence, checkpoint, settings, prompt, reply):
        self._call()
        assert 0 <= lane < self.limits.lanes
        self.lanes[lane] = FakeLane(sequence, self.restore(lane, checkpoint), prompt, len(reply))

    def restore(self, lane, checkpoint):
        return 0 if checkpoint is None else self.checkpoints[checkpoint]

    def step(self, rows):
        assert sum(len(row.tokens) for row in rows if len(row.tokens) > 1) <= self.limits.chunk
        samples = []
        for row in rows:
            self._call()  # so that a failure can leave a batch half done
            lane = self.lanes[row.lane]
            held = self.sequences[lane.sequence]
            for token in row.tokens:
                held.hashes.append(fold(held.hashes[-1], token))
                lane.recurrent = fold(lane.recurrent, token)
            assert held.length <= held.capacity
            self.computed += len(row.tokens)
            recurrent = lane.recurrent if self.limits.recurrent else held.hashes[-1]
            state = (held.hashes[-1], recurrent)
            samples.append(
                Sample(self.pick(sum(state) // 2, lane), logits=state) if row.sample else None
            )
            lane.drawn += row.sample
        return samples

    def used_bytes(self):
        tokens = sum(held.capacity for held in self.sequences.values())
        return tokens + CHECKPOINT_BYTES * len(self.checkpoints)

    def _call(self, more_bytes=0):
        assert not self.broken, "the engine was used after a failure, with no reset"
        if self.fail_in is not None:
            self.fail_in -= 1
            if self.fail_in < 0:
                self.fail_in, self.broken = None, True
                raise DeviceLostError
        if self.used_bytes() + more_bytes > self.limits.cache_bytes:
            raise CacheFullError


class DeviceLostError(Exception):
    pass
