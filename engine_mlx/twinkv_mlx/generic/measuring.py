"""What a generic model's states take and what can be done with them, from short runs.

MLX knows the shapes of a run without computing it, so no weights are needed.
"""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import ChunkedKVCache, KVCache, RotatingKVCache, make_prompt_cache

from twinkv_common.errors import StartupError
from twinkv_common.model.apple_chips import USUAL_CHUNK_TOKENS
from twinkv_common.model.spec import ModelSpec, Size
from twinkv_common.model.support import Feature

from .caches import arrays_in, leaves, nbytes
from .loading import load, refusing_failure, without_weights
from .transfer import LAYOUT_VERSION, is_plain_data

_TRIAL_TOKENS = 32


class _Leaf(NamedTuple):
    """One cache after two runs."""

    cache: Any
    growth: int  # in bytes, over the second run


class _Trial(NamedTuple):
    leaves: list[_Leaf]
    vocab: int


class _Bytes(NamedTuple):
    token: int
    checkpoint: int


def measure(folder: Path, spec: ModelSpec) -> ModelSpec:
    """The spec with its sizes, and with the features that its caches rule out."""
    assert spec.generic
    load_as = partial(load, folder, strict=False, get_model_classes=without_weights)
    model, config = load_as(mx.float32)
    trial = _trial(model)
    wide = _bytes_of(trial)
    narrow = _bytes_of(_trial(load_as(mx.bfloat16)[0]))
    bits = (config.get("quantization") or {}).get("bits") or 0
    obstacles = _obstacles(trial)
    generic = replace(
        spec.generic,
        parameters=_count_parameters(model, bits),
        bits=bits,
        # A model with no KV still needs a size for a token, since budgets are counted in tokens.
        token=Size(max(narrow.token, 2), max(wide.token, 4)),
        checkpoint=Size(narrow.checkpoint, wide.checkpoint),
        code=_code_name(),
        lacking=frozenset(obstacles),
        why_lacking=", and ".join(dict.fromkeys(obstacles.values())),
    )
    return replace(spec, vocab=trial.vocab, generic=generic)


def _trial(model: Any) -> _Trial:
    cache = make_prompt_cache(model)
    tokens = mx.zeros((1, _TRIAL_TOKENS), mx.int32)
    with refusing_failure("run"):
        model(tokens, cache=cache)
        first_sizes = [nbytes(leaf) for leaf in leaves(cache)]
        logits = model(tokens, cache=cache)
    found = []
    for leaf, first_size in zip(leaves(cache), first_sizes, strict=True):
        if type(leaf) is KVCache and not _has_one_slot_a_token(leaf):
            raise StartupError(
                "this model's KV does not have one entry for each token, so no prefix of it could"
                " be reused: use another model"
            )
        found.append(_Leaf(leaf, growth=max(nbytes(leaf) - first_size, 0)))
    return _Trial(found, vocab=logits.shape[-1])


def _has_one_slot_a_token(cache: KVCache | RotatingKVCache) -> bool:
    """A layer that reads another's KV may leave its own cache empty."""
    return cache.offset in (0, 2 * _TRIAL_TOKENS)


def _bytes_of(trial: _Trial) -> _Bytes:
    token = 0
    checkpoint = 0
    for cache, growth in trial.leaves:
        if type(cache) is KVCache:
            token += _slot_bytes(cache)
        elif isinstance(cache, RotatingKVCache):
            # mlx-lm's windows also hold the last chunk of a prefill.
            checkpoint += _slot_bytes(cache) * (cache.max_size + USUAL_CHUNK_TOKENS)
        elif isinstance(cache, ChunkedKVCache):
            checkpoint += _slot_bytes(cache) * (cache.chunk_size + USUAL_CHUNK_TOKENS)
        else:
            # What grows in any other cache is held three times: by the lane and two checkpoints.
            token += 3 * growth // _TRIAL_TOKENS
            checkpoint += max(nbytes(cache), 1)
    return _Bytes(token, checkpoint)


def _obstacles(trial: _Trial) -> dict[Feature, str]:
    """Why a feature would be inexact or ruinous with these caches, for each such feature."""
    obstacles = {}
    for cache, growth in trial.leaves:
        name = type(cache).__name__
        if not is_plain_data(cache):
            cause = f"its {name} holds more than arrays and numbers"
            return {Feature.DISK_CACHE: cause, Feature.LOOKAHEAD: cause}
        if type(cache) is RotatingKVCache:
            if not _has_one_slot_a_token(cache):
                obstacles[Feature.LOOKAHEAD] = f"its {name} does not have one entry for each token"
        elif growth and type(cache) not in (KVCache, ChunkedKVCache):
            obstacles[Feature.DISK_CACHE] = (
                f"its {name} grows with the context, and every turn would write all of it again"
            )
    return obstacles


def _code_name() -> str:
    """New models are often run from a branch of mlx-lm, whose version is that of a release."""
    digest = hashlib.sha256()
    for path in sorted((Path(mlx_lm.__file__).parent / "models").rglob("*.py")):
        digest.update(path.read_bytes())
    return f"mlx-lm {mlx_lm.__version__} ({digest.hexdigest()[:16]}) in layout {LAYOUT_VERSION}"


def _slot_bytes(cache: KVCache | RotatingKVCache | ChunkedKVCache) -> int:
    """The bytes of one token's keys and values."""
    if cache.keys is None:
        return 0
    return int(nbytes(cache) // cache.keys.shape[2])


def _count_parameters(model: Any, bits: int) -> int:
    total = 0
    for name, weight in arrays_in(model.parameters()).items():
        if name.endswith((".scales", ".biases")):
            continue
        if bits and weight.dtype == mx.uint32:
            total += weight.size * 32 // bits
        else:
            total += weight.size
    return total
