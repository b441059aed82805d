"""How much context and cache a model gets on a device."""

from dataclasses import dataclass, replace
from typing import Literal

from ..errors import StartupError
from .sharding import Sharding
from .spec import ModelSpec

Dtype = Literal["bfloat16", "float32"]
Speculate = Literal["auto", "off", "ngram", "mtp"]

ROOM_STEP = 256  # no engine rounds the room for a whole context up by more than this many tokens
_CPU_CACHE = 2 << 30
_MOST_CONTEXTS = 64


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda", "metal"]
    name: str
    free_bytes: int  # on each
    count: int | None = None  # None where ranks are processes
    asynchronous: bool = False  # whether the device computes while the host goes on


@dataclass(frozen=True)
class Limits:
    ctx: int
    lanes: int
    chunk: int  # the most prompt tokens in one step
    dtype: Dtype
    cache_bytes: int
    cache_tokens: int
    checkpoint_tokens: int  # what a checkpoint costs, in tokens of KV
    draft: int = 0  # the most tokens guessed in one step
    drafts_from_head: bool = False  # else from the context
    break_even: int = 0  # a draft with fewer accepted tokens makes drafting rest
    deterministic: bool = False
    lookahead: bool = False  # whether a step is launched before the last one is read
    slides: bool = False  # whether `Engine.slide` will be called
    tp_size: int = 1  # of tensor parallelism; the bytes above are each rank's
    archives: bool = False  # the same, of `export` and `restore`

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def recurrent(self) -> bool:
        return self.checkpoint_tokens > 0


def size_for(
    spec: ModelSpec,
    device: Device,
    lanes: int,
    dtype: Dtype | None = None,
    ctx: int | None = None,
    cache_bytes: int | None = None,
    speculate: Speculate = "off",
    deterministic: bool = False,
    slides: bool = False,
    tp_size: int = 1,
) -> Limits:
    """Fill in what the user left open. A lone request of any legal length fits the result."""
    if ctx and ctx > spec.max_positions:
        raise StartupError(
            f"--ctx {ctx} is past the model's limit: use at most {spec.max_positions}"
        )
    if slides and (spec.delta or deterministic):
        cause = "this model's recurrent layers would keep the dropped tokens"
        raise StartupError(
            "--context-shift slide is unsafe here, as"
            f" {cause if spec.delta else 'it is not deterministic'}: use rebuild"
        )
    if spec.generic and (slides or tp_size > 1 or speculate in ("ngram", "mtp")):
        flag = (
            "--context-shift slide"
            if slides
            else "--tensor-parallel"
            if tp_size > 1
            else "--speculate"
        )
        raise StartupError(f"this model runs on mlx-lm's own code, which cannot do {flag}: drop it")
    spec = Sharding(spec, tp_size).local
    if tp_size > (device.count or tp_size):
        hint = f" (JAX_NUM_CPU_DEVICES={tp_size} makes virtual ones)" * (device.kind == "cpu")
        raise StartupError(
            f"--tensor-parallel {tp_size} needs as many devices, and there are {device.count}{hint}"
        )
    if device.kind == "cpu":
        device = replace(device, free_bytes=device.free_bytes // tp_size)
    dtype = dtype or _default_dtype(spec, device)
    itemsize = 4 if dtype == "float32" else 2
    per_token, checkpoint = spec.token_bytes(itemsize), spec.checkpoint_bytes(itemsize)
    fixed = spec.weight_bytes(itemsize) + lanes * checkpoint
    spare = device.free_bytes - fixed
    if spare < (cache_bytes or 1):
        smaller = [
            f"--quantize {bits} ({show_bytes(size)} of weights)"
            for bits in (() if spec.bits else (8, 4))
            if (size := spec.quantized(bits).weight_bytes(itemsize))
            + lanes * checkpoint
            + (cache_bytes or 0)
            < device.free_bytes
        ]
        advice = [*smaller[:1], *["a lower --cache-memory"] * (spare > 0), "a smaller model"]
        raise StartupError(
            f"the model needs {show_bytes(fixed)}"
            f"{f' and the cache {show_bytes(cache_bytes)}' if cache_bytes else ''},"
            f" but {show_bytes(device.free_bytes)} is free: use {', or '.join(advice)}"
        )
    overhead = 2 * (checkpoint + ROOM_STEP * per_token) if checkpoint else 0

    def bytes_for(tokens: int) -> int:
        return round_up(tokens, ROOM_STEP) * per_token + overhead

    if cache_bytes is None:
        whole = bytes_for(ctx or spec.max_positions)
        # The rest is for activations, and where memory is shared, for the user's other programs.
        cache_bytes = min(
            int(spare * (0.8 if device.kind == "cuda" else 0.6)), _MOST_CONTEXTS * whole
        )
        if device.kind == "cpu":
            cache_bytes = min(cache_bytes, max(_CPU_CACHE, whole if ctx else 0))
    fits = (cache_bytes - overhead) // per_token // ROOM_STEP * ROOM_STEP
    if fits < (ctx or 1):
        raise StartupError(
            f"a context of {ctx or ROOM_STEP} tokens needs {show_bytes(bytes_for(ctx or 1))}"
            f" of cache, not {show_bytes(cache_bytes)}: raise --cache-memory or lower --ctx"
        )
    ctx = ctx or min(spec.max_positions, fits)
    chunk = min({"cpu": 256, "metal": 512, "cuda": 2048}[device.kind], round_up(ctx, ROOM_STEP))
    # Chunks are also the unit of reuse there, so they are smaller.
    chunk //= 4 if deterministic else 1
    return Limits(
        ctx,
        lanes,
        chunk,
        dtype,
        cache_bytes,
        cache_tokens=cache_bytes // per_token,
        checkpoint_tokens=-(-checkpoint // per_token),
        draft=(3 if spec.mtp else 7) * (speculates(speculate, deterministic) and not spec.generic),
        drafts_from_head=spec.mtp,
        # Checking a draft costs a GPU about one step, and a CPU two or three.
        break_even=(2 if device.kind == "cpu" else 1) * (speculate == "auto"),
        deterministic=deterministic,
        lookahead=device.asynchronous and not deterministic and not spec.generic,
        slides=slides,
        tp_size=tp_size,
    )


def speculates(speculate: Speculate, deterministic: bool) -> bool:
    return speculate != "off" and not (speculate == "auto" and deterministic)


def _default_dtype(spec: ModelSpec, device: Device) -> Dtype:
    # Most CPUs have no bfloat16 arithmetic, and most kernels convert the weights at every step.
    roomy = 2 * spec.weight_bytes(4) < device.free_bytes
    return "float32" if device.kind == "cpu" and roomy else "bfloat16"


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def show_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
