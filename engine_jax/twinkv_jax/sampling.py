"""The host's side of sampling: each lane's settings, a step's orders, and reading the samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from twinkv_common.engine import Masks, Row, Sample, Sampling

from .layers import sampler
from .layers.batch import Shape
from .layers.sampler import NO_ORDER, NO_TOKEN, Logprobs, Order, Settings
from .model import Model


@dataclass
class _Reply:
    settings: Sampling
    length: int  # the tokens sampled so far, which fixes the next one's noise


class _SampledRow(NamedTuple):
    batch_index: int
    lane: int
    reply: _Reply  # the lane may have another by the time that the sample is read


class _Arrays(NamedTuple):
    """What comes to the host. The last two come only if some row asked for them."""

    tokens: jax.Array  # [T, B]
    logprobs: Logprobs | None = None
    logits: jax.Array | None = None  # [B, T, vocab]


class UnreadSamples(NamedTuple):
    rows: list[_SampledRow]
    arrays: _Arrays


class Sampler:
    """Samples for every lane, from state that stays on the device. The device thread uses it."""

    def __init__(self, model: Model, *, lanes: int, most_rows: int, vocab: int) -> None:
        self._model = model
        self._mesh = model.mesh
        self._most_rows = most_rows
        self._vocab = vocab
        self._mask_bytes = -(-vocab // 8)
        self._replies: dict[int, _Reply] = {}
        # These two are reused from step to step.
        self._logits: dict[Shape, jax.Array] = {}
        self._open_masks: dict[Shape, jax.Array] = {}
        self._state = self._mesh.run(sampler.empty_state, lanes=lanes, vocab=vocab)

    @property
    def last_tokens(self) -> jax.Array:
        """Each lane's latest sample, on the device. It is valid until the next `sample`."""
        return self._state.last_tokens

    def start(
        self, lane: int, settings: Sampling, prompt: Sequence[int], reply: Sequence[int]
    ) -> None:
        numbers = Settings[float](
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            min_p=settings.min_p,
            repetition_penalty=settings.repetition_penalty,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            has_bias=bool(settings.logit_bias),
            wants_logprobs=settings.logprobs is not None,
        )
        bias = np.zeros(self._vocab, np.float32)
        bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
        in_prompt = np.zeros(self._vocab, bool)
        if settings.repetition_penalty != 1:
            in_prompt[list(prompt)] = True
        counts = np.bincount(np.array(reply, np.int32), minlength=self._vocab).astype(np.float32)
        self._state = self._mesh.run(
            sampler.start_lane,
            self._state,
            np.int32(lane),
            np.array(numbers, np.float32),
            bias,
            in_prompt,
            counts,
        )
        self._replies[lane] = _Reply(settings, len(reply))

    def sample(self, hidden: jax.Array, rows: Mapping[int, Row], masks: Masks) -> UnreadSamples:
        """Queue the samples of `rows`, whose keys are their indices in `hidden [B, T, width]`."""
        row_by_row = self._model.kernels.cpu
        shape = Shape(
            rows=self._most_rows if row_by_row else hidden.shape[0] // self._mesh.tp_size,
            tokens=hidden.shape[1],
        )
        wants_logprobs = any(
            self._replies[row.lane].settings.logprobs is not None for row in rows.values()
        )
        logits = self._model.write_logits(hidden, self._take_logits_buffer(shape))
        self._state, tokens, logprobs = self._mesh.run(
            sampler.sample,
            self._state,
            logits,
            self._masks(shape, rows, masks),
            self._orders(shape, rows, masks),
            row_by_row=row_by_row,
            logprobs=row_by_row or wants_logprobs,
        )
        sampled = [
            _SampledRow(index, row.lane, self._replies[row.lane]) for index, row in rows.items()
        ]
        for row in sampled:
            row.reply.length += 1

        arrays = _Arrays(tokens)
        if wants_logprobs:
            arrays = arrays._replace(logprobs=logprobs)
        if any(row.reply.settings.keep_logits for row in sampled):
            arrays = arrays._replace(logits=logits)
        else:
            self._logits[shape] = logits
        return UnreadSamples(sampled, self._start_copy(arrays))

    def read(self, unread: UnreadSamples) -> dict[int, list[Sample]]:
        """Wait for the samples."""
        arrays = jax.tree.map(np.asarray, unread.arrays)
        by_lane = {}
        for row in unread.rows:
            count = int(np.count_nonzero(arrays.tokens[:, row.batch_index] != NO_TOKEN))
            by_lane[row.lane] = [_read_sample(arrays, row, position) for position in range(count)]
            row.reply.length += count - 1  # `sample` has counted the first
        return by_lane

    def _take_logits_buffer(self, shape: Shape) -> jax.Array:
        if shape in self._logits:
            return self._logits.pop(shape)
        return self._mesh.run(sampler.empty_logits, shape=(*shape, self._vocab))

    def _orders(self, shape: Shape, rows: Mapping[int, Row], masks: Masks) -> np.ndarray:
        orders = np.full((shape.tokens, shape.rows, len(NO_ORDER)), NO_ORDER, np.int64)
        for index, row in rows.items():
            reply = self._replies[row.lane]
            draft = row.tokens[1 : 1 + row.drafted]
            for position, drafted_token in enumerate([*draft, NO_TOKEN]):
                key_high, key_low = reply.settings.noise_key(reply.length + position)
                orders[position, index] = Order(
                    lane=row.lane,
                    row=index,
                    position=position,
                    key_high=key_high,
                    key_low=key_low,
                    draft=drafted_token,
                    has_mask=bool(masks.get(row.lane)),
                )
        return orders.astype(np.int32)  # the keys' top bits become signs

    def _masks(self, shape: Shape, rows: Mapping[int, Row], masks: Masks) -> jax.Array:
        if any(masks.get(row.lane) for row in rows.values()):
            packed = self._allow_all(shape)
            for index, row in rows.items():
                for position, mask in enumerate(masks.get(row.lane, ())[: shape.tokens]):
                    packed[index, position] = np.frombuffer(mask, np.uint8, self._mask_bytes)
            return self._mesh.replicate(packed)
        # Most steps have no mask, and send none.
        if shape not in self._open_masks:
            self._open_masks[shape] = self._mesh.replicate(self._allow_all(shape))
        return self._open_masks[shape]

    def _allow_all(self, shape: Shape) -> np.ndarray:
        return np.full((*shape, self._mask_bytes), 0xFF, np.uint8)

    def _start_copy(self, arrays: _Arrays) -> _Arrays:
        """Have the device send the arrays as soon as they exist, ahead of any later step."""
        on_first_rank: _Arrays = jax.tree.map(self._mesh.first, arrays)
        for array in jax.tree.leaves(on_first_rank):
            array.copy_to_host_async()
        return on_first_rank


def _read_sample(arrays: _Arrays, row: _SampledRow, position: int) -> Sample:
    settings = row.reply.settings
    at = (position, row.batch_index)
    sample = Sample(int(arrays.tokens[at]))
    if settings.keep_logits:
        assert arrays.logits is not None
        sample = sample._replace(logits=arrays.logits[row.batch_index, position].tolist())
    if settings.logprobs is not None:
        assert arrays.logprobs is not None
        tokens = arrays.logprobs.top_tokens[at][: settings.logprobs].tolist()
        logprobs = arrays.logprobs.top_logprobs[at][: settings.logprobs].tolist()
        sample = sample._replace(
            logprob=float(arrays.logprobs.chosen[at]),
            alternatives=list(zip(tokens, logprobs, strict=True)),
        )
    return sample
