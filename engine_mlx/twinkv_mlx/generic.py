"""Any other text model that mlx-lm loads, through its own forward pass and its own caches.

A plain `KVCache` can be cut anywhere, so those make up a sequence. Every other kind (a sliding
window, a state-space layer) counts as recurrent state, and is copied whole into a checkpoint.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.utils import _get_classes, load_model, maybe_set_recommended_wired_limit

from twinkv_common.engine import Blocking, CacheFullError, Row, Sample, Sampling
from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import ROOM_STEP, Limits, round_up
from twinkv_common.model.spec import ModelSpec

from .engine import build_kernels
from .sampling import Sampler, finish

_TRIAL = 32  # tokens
_SLACK = 512  # a sliding window also holds the last chunk


def measure(folder: Path, spec: ModelSpec) -> ModelSpec:
    """Sizes from the shapes of two short runs, which MLX knows without computing them."""
    assert spec.generic
    model, config = _load(folder, mx.float32, strict=False, get_model_classes=_without_weights)
    cache, sizes = make_prompt_cache(model), []
    for _ in range(2):
        logits = model(mx.zeros((1, _TRIAL), mx.int32), cache=cache)
        sizes.append([_nbytes(leaf) for leaf in _leaves(cache)])
    per_token = state = 0
    for leaf, before, after in zip(_leaves(cache), *sizes, strict=True):
        if isinstance(leaf, KVCache | RotatingKVCache):
            each = 0 if leaf.keys is None else after // leaf.keys.shape[2]
            per_token += each * isinstance(leaf, KVCache)
            state += each * (leaf.max_size + _SLACK) if isinstance(leaf, RotatingKVCache) else 0
        else:  # what grows is held by the lane, and by two checkpoints
            per_token += 3 * max(after - before, 0) // _TRIAL
            state += max(after, 1)
    bits = (config.get("quantization") or {}).get("bits")
    parameters = sum(
        value.size * (32 // (bits or 32) if value.dtype == mx.uint32 else 1)
        for name, value in _arrays(model.parameters())
        if not name.endswith((".scales", ".biases"))
    )
    sizes_known = replace(spec.generic, parameters=parameters, bits=bits or 0)
    generic = replace(sizes_known, token_values=max(per_token // 4, 1), state_bytes=state)
    return replace(spec, vocab=logits.shape[-1], generic=generic)


def _without_weights(config: dict[str, Any]) -> tuple[type, type]:
    """They may not have been downloaded, and some models cannot tidy an empty checkpoint."""
    model, arguments = _get_classes(config)
    return type("Unloaded", (model,), {"sanitize": lambda self, weights: {}}), arguments


def _load(folder: Path, dtype: mx.Dtype, **options: Any) -> tuple[Any, dict[str, Any]]:
    try:
        model, config = load_model(folder, lazy=True, **options)
    except Exception as error:  # each architecture checks its config in its own way
        cause = " ".join(str(error).split())[:200]
        raise StartupError(f"mlx-lm cannot load this model ({cause})") from error
    may_cast = getattr(model, "cast_predicate", lambda _: True)

    def cast(name: str, value: mx.array) -> mx.array:
        wanted = mx.issubdtype(value.dtype, mx.floating) and (dtype == mx.float32 or may_cast(name))
        return value.astype(dtype) if wanted else value

    model.update(tree_map_with_path(cast, model.parameters()))
    return model, config


@dataclass
class _Sequence:
    caches: list[KVCache]
    room: int


@dataclass
class _Lane:
    cache: list[Any]
    sampler: Sampler


class GenericEngine(Blocking):
    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        self._spec, self._limits, self._handles = spec, limits, count()
        maybe_set_recommended_wired_limit()
        self._model, _ = _load(files[0].parent, getattr(mx, limits.dtype), strict=True)
        if packed := spec.quantization:
            chooses = getattr(self._model, "quant_predicate", None) or (lambda *_: True)
            quantize(
                self._model,
                packed.usual.group,
                packed.usual.bits,
                class_predicate=lambda path, module: (
                    hasattr(module, "to_quantized")
                    and module.weight.shape[-1] % packed.usual.group == 0
                    and chooses(path, module)
                ),
            )
        for _, value in _arrays(self._model.parameters()):
            mx.eval(value)
        self.reset()

    def reset(self) -> None:
        self._sequences: dict[int, _Sequence] = {}
        self._checkpoints: dict[int, tuple[list[Any], int]] = {}  # with their bytes
        self._lanes: dict[int, _Lane] = {}
        mx.clear_cache()

    def warm_up(self) -> None:
        build_kernels(self)

    def open(self, source: int | None, length: int, capacity: int) -> int:
        self._check_room(self._bytes_for(capacity))
        if source is None:
            caches = _split(make_prompt_cache(self._model))[0]
        else:
            caches = deepcopy(self._sequences[source].caches)  # MLX copies when one is written
        self._sequences[handle := next(self._handles)] = _Sequence(caches, capacity)
        self.trim(handle, length)
        self._sequences[handle].room = capacity
        return handle

    def reserve(self, sequence: int, capacity: int) -> None:
        held = self._sequences[sequence]
        self._check_room(self._bytes_for(capacity) - self._bytes_for(held.room))
        held.room = max(held.room, capacity)

    def trim(self, sequence: int, length: int) -> None:
        held, room = self._sequences[sequence], round_up(length, ROOM_STEP)
        held.room = length
        for cache in held.caches:
            cache.offset = min(cache.offset, length)
            if cache.keys is not None and cache.keys.shape[2] > room + ROOM_STEP:
                kept = (part[:, :, :length] * 1 for part in (cache.keys, cache.values))
                cache.keys, cache.values = kept
                mx.eval(cache.keys, cache.values)

    def checkpoint(self, lane: int) -> int:
        state = deepcopy(_split(self._lanes[lane].cache)[1])
        self._check_room(size := sum(map(_nbytes, state)))
        self._checkpoints[handle := next(self._handles)] = state, size
        return handle

    def release(self, handle: int) -> None:
        if not self._checkpoints.pop(handle, None):
            del self._sequences[handle]

    def start(
        self,
        lane: int,
        sequence: int,
        checkpoint: int | None,
        settings: Sampling,
        prompt: Sequence[int],
        reply: Sequence[int],
    ) -> None:
        cache = make_prompt_cache(self._model)
        state = _split(cache)[1]
        if checkpoint is not None:
            state = deepcopy(self._checkpoints[checkpoint][0])
        given = {True: iter(self._sequences[sequence].caches), False: iter(state)}

        def fill(part: Any) -> Any:
            if isinstance(part, CacheList):
                return CacheList(*map(fill, part.caches))
            return next(given[type(part) is KVCache])

        sampler = Sampler(settings, self._spec.vocab, prompt, reply)
        self._lanes[lane] = _Lane(list(map(fill, cache)), sampler)

    def step(self, rows: Sequence[Row]) -> list[list[Sample]]:
        drawn = []
        for row in rows:
            lane, tokens = self._lanes[row.lane], list(row.tokens)
            # The last token goes alone, so that the logits of the others are never computed.
            for part in filter(None, (tokens[:-1], tokens[-1:]) if row.sample else [tokens]):
                logits = self._model(mx.array([part]), cache=lane.cache)
            mask = row.masks[0] if row.masks else None
            drawn.append(
                [lane.sampler.draw(logits[0, -1].astype(mx.float32), mask)] if row.sample else []
            )
        leaves = [leaf for row in rows for leaf in _leaves(self._lanes[row.lane].cache)]
        mx.eval(drawn, [value for leaf in leaves for _, value in _arrays(vars(leaf))])
        if any(len(row.tokens) > 1 for row in rows):
            mx.clear_cache()
        return [list(map(finish, own)) for own in drawn]

    def used_bytes(self) -> int:
        sequences = sum(self._bytes_for(held.room) for held in self._sequences.values())
        return sequences + sum(size for _, size in self._checkpoints.values())

    def _lacking(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("start-up turns off the features that call this")

    commit = draft = slide = export = restore = _lacking

    def _bytes_for(self, tokens: int) -> int:
        return round_up(tokens, ROOM_STEP) * self._spec.token_bytes(self._limits.itemsize)

    def _check_room(self, more: int) -> None:
        if self.used_bytes() + more > self._limits.cache_bytes:
            raise CacheFullError


def _leaves(cache: Sequence[Any]) -> Iterator[Any]:
    for part in cache:
        yield from _leaves(part.caches) if isinstance(part, CacheList) else [part]


def _split(cache: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    leaves = list(_leaves(cache))
    return [c for c in leaves if type(c) is KVCache], [c for c in leaves if type(c) is not KVCache]


def _arrays(tree: Any) -> list[tuple[str, mx.array]]:
    flat: Any = tree_flatten(tree)
    return [(name, value) for name, value in flat if isinstance(value, mx.array)]


def _nbytes(leaf: Any) -> int:
    return sum(value.nbytes for _, value in _arrays(vars(leaf)))
