"""One layer of compressed attention on JAX, against its definition in NumPy, token by token."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinkv_common.model.layers import CompressedAttention, Indexer
from twinkv_common.model.rope import Rope
from twinkv_jax.cache.compressed_rows import CompressedRows
from twinkv_jax.cache.pool import NO_LANE, PAGE
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.xla.indexer import NO_ROW, IndexQueries, choose_rows
from twinkv_jax.kernels.xla.tiling import Tiling
from twinkv_jax.layers import compressed_attention
from twinkv_jax.layers.batch import Batch, join_tokens, split_tokens
from twinkv_jax.mesh import Mesh, program

WINDOWED = CompressedAttention(
    width=12,
    heads=4,
    head_dim=10,
    query_rank=6,
    output_groups=2,
    output_rank=5,
    window=5,
    rope=Rope((0.7, 0.05)),
    eps=1e-6,
)
INDEXED = replace(WINDOWED, rate=4, overlap=True, indexer=Indexer(heads=2, head_dim=6, top_k=3))
SORTS = {
    "indexed": INDEXED,
    "windowed": WINDOWED,
    "rows across pages": replace(WINDOWED, rate=128),
    "rows that straddle a page": replace(WINDOWED, rate=6),
}
EVERY_SORT = [
    pytest.param(spec, id=name, marks=[] if spec is INDEXED else [pytest.mark.slow])
    for name, spec in SORTS.items()
]
LANES = 3
PAGES = 7  # of each lane
WIDTH = 8  # of a draft check
# So that a few tokens take several tiles, and a few rows several blocks.
TILING = Tiling(queries=4, block_bytes=2000, whole_table=False)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(compressed_attention, "CPU_TILING", TILING)
    monkeypatch.setattr(compressed_attention, "GPU_TILING", TILING._replace(whole_table=True))


@cache
def weights_of(spec):
    random = np.random.default_rng(0)
    return {
        name: random.normal(scale=0.4, size=weight.shape).astype(np.float32) + ("norm" in name)
        for name, weight in spec.weights.items()
    }


def inputs(length, seed):
    return np.random.default_rng(seed).normal(size=(length, WINDOWED.width)).astype(np.float32)


def softmax(scores):
    shares = np.exp(scores - scores.max(0))
    return shares / shares.sum(0)


class Definition:
    """The layer over a whole sequence, in float64, with no state."""

    def __init__(self, spec, x):
        self.spec = spec
        self.x = x.astype(np.float64)

    def weight(self, name):
        return weights_of(self.spec)[f"self_attn.{name}"]

    def linear(self, name, x):
        return x @ self.weight(f"{name}.weight").T

    def norm(self, x, name=None):
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.spec.eps)
        return x * self.weight(f"{name}.weight") if name else x

    def rotate(self, x, position):
        turns = np.exp(1j * position * np.array(self.spec.rope.frequencies))
        real, imaginary, unrotated = np.split(x, [len(turns), 2 * len(turns)], -1)
        pairs = (real + 1j * imaginary) * turns
        return np.concatenate([pairs.real, pairs.imag, unrotated], -1)

    def terms(self, name):
        gates = self.linear(f"{name}.gate_proj", self.x)
        gates += self.weight(f"{name}.position_bias")[np.arange(len(self.x)) % self.spec.rate]
        return np.stack([self.linear(f"{name}.kv_proj", self.x), gates])

    def rows(self, name):
        rate = self.spec.rate
        terms = self.terms(name)
        rows = []
        for start in range(0, len(self.x) - rate + 1, rate):
            group = terms[:, start : start + rate]
            if self.spec.overlap:
                first, second = np.split(terms, 2, -1)
                earlier = first[:, max(start - rate, 0) : start]
                group = np.concatenate([earlier, second[:, start : start + rate]], 1)
            mean = (softmax(group[1]) * group[0]).sum(0)
            rows.append(self.rotate(self.norm(mean, f"{name}.kv_norm"), start))
        return rows

    def outputs(self):
        spec = self.spec
        low_rank = self.norm(self.linear("q_a_proj", self.x), "q_a_norm")
        vectors = self.norm(self.linear("kv_proj", self.x), "kv_norm")
        vectors = [self.rotate(vector, position) for position, vector in enumerate(vectors)]
        rows = self.rows("compressor") if spec.rate else []
        index_keys = self.rows("compressor.indexer") if spec.indexer else []
        outputs = []
        for position, low in enumerate(low_rank):
            seen = range((position + 1) // spec.rate if spec.rate else 0)
            if spec.indexer:
                seen = self.chosen(position, low, index_keys[: len(seen)])
            window = vectors[max(position + 1 - spec.window, 0) : position + 1]
            keys = np.array(window + [rows[index] for index in seen])
            queries = self.norm(self.linear("q_b_proj", low).reshape(spec.heads, -1))
            scores = keys @ self.rotate(queries, position).T / spec.head_dim**0.5
            shares = softmax(np.vstack([scores, self.weight("sinks")]))[:-1]
            heads = self.rotate(shares.T @ keys, -position).reshape(spec.output_groups, -1)
            grouped = self.weight("o_a_proj.weight").reshape(len(heads), spec.output_rank, -1)
            outputs.append(self.linear("o_b_proj", np.einsum("gi,goi->go", heads, grouped).ravel()))
        return np.array(outputs)

    def chosen(self, position, low_rank, keys):
        queries = self.linear("compressor.indexer.q_b_proj", low_rank)
        queries = self.rotate(queries.reshape(self.spec.indexer.heads, -1), position)
        by_head = self.linear("compressor.indexer.scorer.weights_proj", self.x[position])
        scores = [by_head @ np.maximum(queries @ key, 0) for key in keys]
        return sorted(range(len(keys)), key=lambda row: -scores[row])[: self.spec.indexer.top_k]


@partial(jax.jit, static_argnames=("spec", "cpu", "tentative"))
def run_pass(state, xs, batches, kept, *, spec, cpu, tentative):
    kernels = Kernels(cpu=cpu, block=PAGE)
    batches = [batch.with_rotations([spec.rope]) for batch in batches]
    weights = jax.tree.map(jnp.asarray, weights_of(spec))
    output, state, all_pending = compressed_attention.forward(
        spec, kernels, weights, state, join_tokens(xs), batches, tentative
    )
    for pending, batch, counts in zip(all_pending, batches, kept, strict=True):
        state = compressed_attention.commit(spec, kernels, state, pending, batch.keeping(counts))
    return split_tokens(output, batches), state


class Lanes:
    """A layer's state, in scattered pages that start as NaN, and the inputs that each lane kept."""

    def __init__(self, spec, cpu=True):
        self.spec = spec
        self.cpu = cpu
        self.table = np.random.default_rng(0).permutation(LANES * PAGES).reshape(LANES, PAGES)
        self.kept = [inputs(0, 0)] * LANES
        self.outputs = [inputs(0, 0)] * LANES
        self.state = {}
        for name, state in spec.states.items():
            if state.per_token:
                self.state[name] = np.full((LANES * PAGES, PAGE, *state.shape), 2**32 - 1, "uint32")
            else:
                dtype = "float32" if state.float32 else "uint32"
                self.state[name] = np.zeros((LANES, *state.shape), dtype)

    def step(self, *parts):
        """A part is its width, whether it is tentative, and for each lane `(inputs, kept)`."""
        xs, batches, all_kept = [], [], []
        for width, _, rows in parts:
            x = np.zeros((LANES, width, self.spec.width), np.float32)
            lanes = np.full(LANES, NO_LANE)
            starts, counts, kept = np.zeros((3, LANES), int)
            for lane, (new, kept[lane]) in rows.items():
                x[lane, : len(new)] = new
                lanes[lane], starts[lane], counts[lane] = lane, len(self.kept[lane]), len(new)
            xs.append(x)
            batches.append(Batch(np.zeros((LANES, width), int), lanes, starts, counts, self.table))
            all_kept.append(kept)
        tentative = tuple(is_tentative for _, is_tentative, _ in parts)
        outputs, self.state = run_pass(
            self.state, xs, batches, all_kept, spec=self.spec, cpu=self.cpu, tentative=tentative
        )
        for output, (_, _, rows) in zip(outputs, parts, strict=True):
            for lane, (new, kept) in rows.items():
                self.kept[lane] = np.vstack([self.kept[lane], new[:kept]])
                self.outputs[lane] = np.vstack([self.outputs[lane], np.array(output)[lane, :kept]])

    def check_drafts(self, steps):
        """Each lane tries some tokens and keeps some, or none, so it stops at every phase."""
        random = np.random.default_rng(1)
        for step in range(steps):
            rows = {}
            for lane in range(LANES):
                count = random.integers(1, WIDTH + 1)
                rows[lane] = inputs(count, seed=step * LANES + lane), random.integers(count + 1)
            self.step((WIDTH, True, rows))

    def assert_defined(self):
        for x, outputs in zip(self.kept, self.outputs, strict=True):
            np.testing.assert_allclose(outputs, Definition(self.spec, x).outputs(), atol=1e-4)


def steps_for(spec):
    """Enough for three groups."""
    return max(40, (spec.rate or 0) + 20)


@pytest.mark.parametrize("spec", EVERY_SORT)
def test_rows_at_any_phase_that_keep_any_part_of_their_drafts(spec):
    lanes = Lanes(spec)
    lanes.check_drafts(steps_for(spec))
    assert min(map(len, lanes.kept)) > max(PAGE, 2 * (spec.rate or 0))
    lanes.assert_defined()


@pytest.mark.slow
@pytest.mark.parametrize("spec", SORTS.values(), ids=SORTS)
def test_a_gpu_pass_of_a_chunk_and_its_riders(spec):
    lanes = Lanes(spec, cpu=False)
    for step, length in enumerate([1, 2, 140, 3, 129, 61, 64]):
        riders = {lane: (inputs(1, seed=10 * step + lane), int(step != lane)) for lane in (1, 2)}
        lanes.step((144, False, {0: (inputs(length, seed=10 * step), length)}), (1, True, riders))
    lanes.assert_defined()


def test_the_state_is_laid_out_as_declared():
    lanes = Lanes(INDEXED)
    for step in range(14):
        lanes.step((WIDTH, True, {1: (inputs(WIDTH, seed=step), 5)}))
        length = len(lanes.kept[1])
        closed, phase = divmod(length, INDEXED.rate)
        definition = Definition(INDEXED, lanes.kept[1])
        for compressor in INDEXED.compressors:
            name = compressor.name.removeprefix("self_attn.")
            rows = np.array([np.zeros(compressor.dim), *definition.rows(name)])
            padded = np.pad(rows, [(0, 0), (0, -compressor.dim % compressor.rate)])
            terms = definition.terms(name)
            open_group = np.zeros((2, compressor.channels))
            if phase:
                open_group = mean_and_mass(terms[:, -phase:])
            last_group = terms[:, (closed - 1) * compressor.rate : length - phase, : compressor.dim]
            expected = {
                "slices": padded.reshape(-1, compressor.slice_dim)[:length],
                "last_row": rows[-1],
                "open_group": open_group,
                "last_group": mean_and_mass(last_group),
            }
            for state, values in expected.items():
                held = np.array(lanes.state[compressor.state_name(state)]).view(np.float32)
                held = np.vstack(held[lanes.table[1]])[:length] if state == "slices" else held[1]
                np.testing.assert_allclose(held, values, atol=1e-5, err_msg=state)


def mean_and_mass(terms):
    values, gates = terms
    return np.stack([(softmax(gates) * values).sum(0), np.log(np.exp(gates).sum(0))])


@pytest.mark.parametrize("block_bytes", [20, 10**6])
def test_the_earlier_of_equal_rows_is_chosen_wherever_blocks_end(block_bytes):
    # The head's weight is negative, so the first query scores these as -1, 0, 0, -2, ...
    keys = np.array([1, -1, -3, 2, 0, -1, 0, -2], np.float32).view(np.uint32)
    pool = np.zeros((1, PAGE, 1), np.uint32)
    pool[0, 1:8, 0] = keys[:-1]
    rows = CompressedRows(pool, np.zeros((1, 1), int), np.array([8]), keys[None, -1:], rate=1)
    tiling = TILING._replace(block_bytes=block_bytes)
    queries = IndexQueries(
        heads=np.ones((1, 3, 1, 1), np.float32),
        head_weights=np.array([[[-1], [1], [1]]], np.float32),
        positions=np.array([[7, 7, 1]]),
    )
    choose = jax.jit(partial(choose_rows, top_k=3, tiling=tiling, sharded=False))
    assert np.sort(choose(queries, rows)[0]).tolist() == [[1, 2, 4], [0, 1, 3], [NO_ROW, 0, 1]]


@pytest.mark.slow
def test_eight_ranks_that_split_the_queries_choose_as_one_does():
    random = np.random.default_rng(0)
    pool = random.normal(size=(2, PAGE, 2)).astype(np.float32).view(np.uint32)
    keys = CompressedRows(pool, np.array([[1, 0]]), np.array([32]), pool[0, :4].reshape(1, 8), 4)
    queries = IndexQueries(
        heads=random.normal(size=(1, 64, 2, 8)),
        head_weights=random.normal(size=(1, 64, 2)),
        positions=np.arange(64, 128)[None],
    )
    choose = partial(choose_rows, top_k=3, tiling=TILING)
    on_ranks = program()(lambda *arrays: choose(*arrays, sharded=True))
    mesh = Mesh(8)
    chosen = mesh.run(on_ranks, *jax.tree.map(mesh.replicate, (queries, keys)))
    alone = jax.jit(partial(choose, sharded=False))(queries, keys)
    np.testing.assert_array_equal(chosen, np.repeat(alone, 8, axis=0))
