"""Sampling on the device, by one program for a whole batch.

A CPU takes the rows in turn, and skips the stages that a row does not need. Its program always has
the rows of the largest batch, as it is slow to compile. A GPU would wait for the host at each such
branch, so it runs every stage, over only the rows of the batch at hand.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.engine import MAX_ALTERNATIVES, Sampling

from ..cache.pool import NO_LANE, read_lanes, write_lanes
from ..mesh import program
from . import thresholds

NO_TOKEN = -1

_GPU_BITS_AT_ONCE = 5  # of a threshold, in one pass over the vocabulary

Number = TypeVar("Number")  # a Python number on the host, and an array on the device
Value = TypeVar("Value")


class Settings(NamedTuple, Generic[Number]):
    """One lane's settings. They are stored as a row of floats."""

    temperature: Number
    top_k: Number
    top_p: Number
    min_p: Number
    repetition_penalty: Number
    presence_penalty: Number
    frequency_penalty: Number
    has_bias: Number
    wants_logprobs: Number


class Order(NamedTuple, Generic[Number]):
    """The host's order for one sample. It is sent as a row of integers."""

    lane: Number
    row: Number  # with the next, where its logits and its mask are
    position: Number
    key_high: Number  # the two words of `Sampling.noise_key`
    key_low: Number
    draft: Number  # the row's next sample is due only if this one gives this token
    has_mask: Number


NO_ORDER = Order(lane=NO_LANE, row=0, position=0, key_high=0, key_low=0, draft=NO_TOKEN, has_mask=0)


class SamplerState(NamedTuple):
    settings: Array  # [lanes, fields of `Settings`]
    bias: Array  # [lanes, vocab]
    in_prompt: Array  # [lanes, vocab]
    counts: Array  # [lanes, vocab], of the reply's tokens
    last_tokens: Array  # [lanes], which chained rows take as their input


class Logprobs(NamedTuple):
    chosen: Array
    top_tokens: Array  # [MAX_ALTERNATIVES], the likeliest first
    top_logprobs: Array


_Sampled = tuple[Array, Logprobs]  # tokens, and their logprobs


class _Stages(NamedTuple):
    """Which stages run. Each passes over the vocabulary, and some do so many times.

    Running a stage for a row that does not need it changes nothing. A `bool` is no branch.
    """

    adjust: Array | bool
    random: Array | bool
    top_k: Array | bool
    top_p: Array | bool
    logprobs: Array | bool
    bits_at_once: int = 1  # that top-k and top-p find of their thresholds
    shortlist: bool = False  # whether they search only that, and not the whole vocabulary


@program()
def empty_state(*, lanes: int, vocab: int) -> SamplerState:
    return SamplerState(
        settings=jnp.zeros((lanes, len(Settings._fields)), jnp.float32),
        bias=jnp.zeros((lanes, vocab), jnp.float32),
        in_prompt=jnp.zeros((lanes, vocab), bool),
        counts=jnp.zeros((lanes, vocab), jnp.float32),
        last_tokens=jnp.zeros(lanes, jnp.int32),
    )


@program()
def empty_logits(*, shape: tuple[int, int, int]) -> Array:
    return jnp.zeros(shape, jnp.float32)


@program(donate="state")
def start_lane(
    state: SamplerState, lane: Array, settings: Array, bias: Array, in_prompt: Array, counts: Array
) -> SamplerState:
    return state._replace(
        settings=state.settings.at[lane].set(settings),
        bias=state.bias.at[lane].set(bias),
        in_prompt=state.in_prompt.at[lane].set(in_prompt),
        counts=state.counts.at[lane].set(counts),
    )


@program(donate="state")
def sample(
    state: SamplerState,
    logits: Array,
    masks: Array,
    orders: Array,
    *,
    row_by_row: bool,
    logprobs: bool,
) -> tuple[SamplerState, Array, Logprobs]:
    """Sample from `logits [B, T, vocab]`, by `masks [B, T, bytes]` and `orders [T, B, fields]`.

    The results start with the axes `[T, B]`, and have `NO_TOKEN` where no sample was due. Unless
    the rows go one by one, `logprobs` must say whether any wants them.
    """
    if row_by_row:
        return _sample_in_rounds(state, logits, masks, orders)
    given = Order(*jnp.moveaxis(orders, -1, 0))
    tokens, chances = _sample_together(state, logits, masks, given, _gpu_stages(logprobs))
    return record(state, given.lane[0], tokens), tokens, chances


def can_propose(settings: Sampling) -> bool:
    """Whether top-k and top-p cut within the shortlist, if at all."""
    if settings.temperature == 0:
        return True
    if settings.top_k > 0:
        return settings.top_k <= thresholds.SHORTLISTED
    return settings.top_p >= 1


@program()
def propose(state: SamplerState, logits: Array, orders: Array) -> Array:
    """The tokens that `sample` would give with no masks, in the rows that `can_propose`.

    Only `record` makes them count.
    """
    rows, count, vocab = logits.shape
    allow_all = jnp.full((rows, count, -(-vocab // 8)), 0xFF, jnp.uint8)
    given = Order(*jnp.moveaxis(orders, -1, 0))
    stages = _gpu_stages(logprobs=False)._replace(shortlist=True)
    tokens, _ = _sample_together(state, logits, allow_all, given, stages)
    return tokens


@program(donate="state")
def record(state: SamplerState, lanes: Array, tokens: Array) -> SamplerState:
    """Add `tokens [T, B]` to the replies of `lanes [B]`."""
    is_due = tokens != NO_TOKEN
    counts = state.counts.at[jnp.where(is_due, lanes, NO_LANE), tokens].add(1, mode="drop")
    last = tokens[is_due.sum(0) - 1, jnp.arange(len(lanes))]
    last_tokens = write_lanes(state.last_tokens, jnp.where(is_due[0], lanes, NO_LANE), last)
    return state._replace(counts=counts, last_tokens=last_tokens)


def _sample_in_rounds(
    state: SamplerState, logits: Array, masks: Array, orders: Array
) -> tuple[SamplerState, Array, Logprobs]:
    """For a CPU. Each of the T rounds leaves out the rows that have parted from their drafts."""

    def sample_round(
        carry: tuple[SamplerState, Array], packed_orders: Array
    ) -> tuple[tuple[SamplerState, Array], _Sampled]:
        state, agrees = carry
        orders = Order(*packed_orders.T)
        lanes = jnp.where(agrees, orders.lane, NO_LANE)
        tokens, chances = _sample_in_turn(state, logits, masks, orders._replace(lane=lanes))
        state = record(state, lanes, tokens[None])
        is_due = lanes != NO_LANE
        agrees = is_due & (tokens == orders.draft)
        return (state, agrees), (jnp.where(is_due, tokens, NO_TOKEN), chances)

    (state, _), rounds = lax.scan(sample_round, (state, jnp.ones(len(logits), bool)), orders)
    return state, *rounds


def _sample_in_turn(
    state: SamplerState, logits: Array, masks: Array, orders: Order[Array]
) -> _Sampled:
    """One row keeps a CPU's core busy, and each runs only its own stages."""
    rows = len(orders.lane)
    stages = _stages_for(_settings_of(state, orders), orders)
    has_stages = jnp.asarray(stages.adjust | stages.random | stages.logprobs)

    def with_stages(index: Array) -> _Sampled:
        order = Order(*jnp.stack(orders, 1)[index])
        settings = _settings_of(state, order)
        at = (order.row, order.position)
        stages = _stages_for(settings, order)
        return _sample_row(state, stages, logits[at], masks[at], order, drafted=jnp.zeros(0))

    def likeliest(index: Array) -> _Sampled:
        return logits[orders.row[index], orders.position[index]].argmax(), _blank_logprobs(logits)

    def sample_row(index: Array, results: _Sampled) -> _Sampled:
        # Merely unpacking a row's settings would take XLA as long as a greedy sample does.
        result = lax.cond(has_stages[index], with_stages, likeliest, index)
        updated: _Sampled = jax.tree.map(
            lambda column, value: column.at[index].set(value), results, result
        )
        return updated

    end = jnp.where(orders.lane != NO_LANE, jnp.arange(rows) + 1, 0).max()
    blank = (jnp.zeros(rows, jnp.int32), _blank_logprobs(logits, rows))
    results: _Sampled = lax.fori_loop(0, end, sample_row, blank)
    return results


def _sample_together(
    state: SamplerState, logits: Array, masks: Array, orders: Order[Array], stages: _Stages
) -> _Sampled:
    """For a GPU, which draws all the `orders [T, B]` at once.

    A sample is due only if those before it gave the draft, so its penalties can count the draft.
    """
    is_before = jnp.tri(len(orders.draft), k=-1, dtype=bool)[:, None]
    drafted = jnp.where(is_before, orders.draft.T, NO_TOKEN)  # [T, B, T]
    sample_all = jax.vmap(jax.vmap(partial(_sample_row, state, stages)))
    tokens, chances = sample_all(logits.swapaxes(0, 1), masks.swapaxes(0, 1), orders, drafted)
    has_parted = (is_before & (tokens != orders.draft).T).any(-1)
    return jnp.where((orders.lane == NO_LANE) | has_parted, NO_TOKEN, tokens), chances


def _gpu_stages(logprobs: bool) -> _Stages:
    return _Stages(
        adjust=True,
        random=True,
        top_k=True,
        top_p=True,
        logprobs=logprobs,
        bits_at_once=_GPU_BITS_AT_ONCE,
    )


def _settings_of(state: SamplerState, orders: Order[Array]) -> Settings[Array]:
    return Settings(*read_lanes(state.settings, orders.lane).T)


def _stages_for(settings: Settings[Array], orders: Order[Array]) -> _Stages:
    is_due = orders.lane != NO_LANE
    is_random = is_due & (settings.temperature > 0)
    is_adjusted = (
        (settings.repetition_penalty != 1)
        | (settings.presence_penalty != 0)
        | (settings.frequency_penalty != 0)
        | (settings.has_bias != 0)
        | (orders.has_mask != 0)
    )
    return _Stages(
        adjust=is_due & is_adjusted,
        random=is_random,
        top_k=is_random & (settings.top_k > 0),
        top_p=is_random & (settings.top_p < 1),
        logprobs=is_due & (settings.wants_logprobs != 0),
    )


def _sample_row(
    state: SamplerState,
    stages: _Stages,
    logits: Array,
    mask: Array,
    order: Order[Array],
    drafted: Array,
) -> _Sampled:
    """`drafted` has the tokens of the reply that `state` does not count yet."""
    settings = _settings_of(state, order)
    scores = _stage(
        stages.adjust, partial(_adjust, state, settings, order.lane, mask, drafted), logits
    )
    scores = _stage(stages.random, partial(_perturb, stages, settings, order), scores)
    token = scores.argmax()
    logprobs = _stage(stages.logprobs, lambda _: _logprobs(logits, token), _blank_logprobs(logits))
    return token, logprobs


def _stage(runs: Array | bool, function: Callable[[Value], Value], x: Value) -> Value:
    if isinstance(runs, bool):
        return function(x) if runs else x
    result: Value = lax.cond(runs, function, lambda unchanged: unchanged, x)
    return result


def _adjust(
    state: SamplerState,
    settings: Settings[Array],
    lane: Array,
    mask: Array,
    drafted: Array,
    logits: Array,
) -> Array:
    """Apply the penalties, the bias and the mask."""
    counts = read_lanes(state.counts, lane)
    for token in drafted:
        counts += jnp.arange(len(logits)) == token
    in_reply = counts > 0
    repetition = settings.repetition_penalty
    penalised = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(read_lanes(state.in_prompt, lane) | in_reply, penalised, logits)
    logits -= jnp.where(in_reply, settings.presence_penalty, 0)
    logits -= settings.frequency_penalty * counts
    logits += read_lanes(state.bias, lane)
    return jnp.where(jnp.unpackbits(mask, count=len(logits), bitorder="little"), logits, -jnp.inf)


def _perturb(
    stages: _Stages, settings: Settings[Array], order: Order[Array], logits: Array
) -> Array:
    """Scores whose largest marks a sample under the temperature, top-k, top-p and min-p."""
    scaled = (logits - logits.max()) / settings.temperature
    probs = jnp.exp(scaled)  # not normalised: the likeliest token has 1
    if stages.shortlist:
        searched = thresholds.shortlist(probs)
        find = partial(thresholds.find_in_shortlist, searched)
    else:
        searched = probs
        find = partial(thresholds.find, searched, bits_at_once=stages.bits_at_once)

    def top_k(lowest: Array) -> Array:
        return jnp.where(settings.top_k > 0, find(jnp.ones_like(searched), settings.top_k), lowest)

    def top_p(lowest: Array) -> Array:
        total = jnp.where(thresholds.reaches(probs, lowest), probs, 0).sum()
        found = find(searched, settings.top_p * total)
        return jnp.where(settings.top_p < 1, jnp.maximum(found, lowest), lowest)

    lowest = _stage(stages.top_k, top_k, jnp.int32(0))
    lowest = _stage(stages.top_p, top_p, lowest)
    allowed = (probs > 0) & thresholds.reaches(probs, lowest) & (probs >= settings.min_p)
    scores = jnp.where(allowed, scaled + _gumbel(order, len(logits)), -jnp.inf)
    return jnp.where(settings.temperature > 0, scores, logits)


def _gumbel(order: Order[Array], size: int) -> Array:
    """Noise from a hash of the key and the token id. The MLX engine computes the very same."""
    x = jnp.arange(size, dtype=jnp.uint32)
    for word in (order.key_high, order.key_low):
        x = x ^ lax.bitcast_convert_type(word, jnp.uint32)
        x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
        x = x ^ (x >> 16)
    return -jnp.log(-jnp.log(((x >> 9) + 0.5) / 2**23))


def _logprobs(logits: Array, token: Array) -> Logprobs:
    logprobs = jax.nn.log_softmax(logits)
    top_logprobs, top_tokens = lax.top_k(logprobs, min(MAX_ALTERNATIVES, len(logprobs)))
    return Logprobs(chosen=logprobs[token], top_tokens=top_tokens, top_logprobs=top_logprobs)


def _blank_logprobs(logits: Array, *leading: int) -> Logprobs:
    top = (*leading, min(MAX_ALTERNATIVES, logits.shape[-1]))
    return Logprobs(
        chosen=jnp.zeros(leading, jnp.float32),
        top_tokens=jnp.zeros(top, jnp.int32),
        top_logprobs=jnp.zeros(top, jnp.float32),
    )
