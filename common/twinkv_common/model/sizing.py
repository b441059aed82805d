"""How much context and cache a model gets on a device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ..errors import StartupError
from .apple_chips import USUAL_CHUNK_TOKENS, AppleChip
from .draft_widths import HEAD_DRAFT_TOKENS, MOST_CHECKED_TOKENS, check_widths
from .sharding import Sharding
from .spec import ModelSpec
from .support import Kind

Dtype = Literal["bfloat16", "float16", "float32"]
Speculate = Literal["auto", "off", "ngram", "mtp"]

CAPACITY_STEP = 256  # no engine rounds a whole context's capacity up by more than this many tokens

_ITEMSIZE = {"bfloat16": 2, "float16": 2, "float32": 4}
_CHUNK_TOKENS = {"cpu": 256, "metal": USUAL_CHUNK_TOKENS, "cuda": 2048}
# The default cache's share of what the weights leave. The rest is for activations, and where
# memory is shared, for the user's other programs. On CUDA it is only an estimate, for `doctor`.
_CACHE_SHARE = {"cpu": 0.6, "metal": 0.6, "cuda": 0.8}
AMPLE_CONTEXT = 2**16  # a coding agent's conversation
_SHORT_CONTEXT = 2**13  # a Mac gets this even if the largest step then passes its working set
_MOST_CARDS = 8  # in one host
_MOST_CONTEXTS = 64  # in a default cache
_CPU_CACHE_BYTES = 2 << 30  # the most by default, unless --ctx or a short context needs more


class ContextTooLongError(StartupError):
    """The cache cannot hold the context. The message ends in a list of fixes."""


@dataclass(frozen=True)
class Device:
    """What an engine found to run on."""

    kind: Literal["cpu", "cuda", "metal"]
    name: str
    free_bytes: int  # on each
    count: int | None = None  # None where ranks are processes
    asynchronous: bool = False  # whether the device computes while the host goes on
    # Whether what steps need has been measured, and is left out of `free_bytes`.
    workspace_is_reserved: bool = False
    # The rest are for a Mac, whose memory is shared.
    workspace_bytes: int | None = None  # an estimate of what steps need, if there is one
    taken_bytes: int = 0  # of `free_bytes`, what other programs would be swapped out of
    replicas: int = 1  # that share the device; `free_bytes` is one's share

    def reserving(self, workspace_bytes: int) -> "Device":
        free_bytes = max(self.free_bytes - workspace_bytes, 0)
        return replace(self, free_bytes=free_bytes, workspace_is_reserved=True)


@dataclass(frozen=True)
class Limits:
    """The sizes and modes that the scheduler and an engine agree on. Any thread may read them."""

    ctx: int
    lanes: int
    chunk: int  # the most prompt tokens in one step
    dtype: Dtype
    cache_bytes: int  # on each rank
    cache_tokens: int
    checkpoint_tokens: int  # what a checkpoint costs, in tokens of KV
    draft: int = 0  # the most tokens in a draft
    drafts_from_head: bool = False  # else from the context
    drafts_by_cost: bool = False  # whether each step takes the source and depth that pay, if any
    narrow_checks: tuple[int, ...] = ()  # the widths of check below that of the deepest draft
    most_checked: int = 0  # tokens in all the rows of a check, unless it is of the narrowest width
    deterministic: bool = False
    lookahead: bool = False  # whether a step is launched before the last one is read
    slides: bool = False  # whether `Engine.slide` will be called
    tp_size: int = 1  # the number of tensor-parallel ranks
    archives: bool = False  # whether states will be exported and restored

    @property
    def itemsize(self) -> int:
        return _ITEMSIZE[self.dtype]

    @property
    def head_draft(self) -> int:
        """How many tokens `Engine.draft` gives."""
        return min(self.draft, HEAD_DRAFT_TOKENS)

    def check_widths(self, rows: int) -> list[int]:
        """The widths, from the narrowest, that a check may have in a step of so many decodes."""
        narrowest, *wider = *self.narrow_checks, 1 + self.draft
        return [narrowest, *(width for width in wider if rows * width <= self.most_checked)]

    def check_width(self, depth: int) -> int:
        """The narrowest that holds a draft of this depth. An engine may pad its rows to it."""
        return next((width for width in self.narrow_checks if width > depth), 1 + self.draft)

    @property
    def checkpoint_bytes(self) -> int:
        return self.checkpoint_tokens * (self.cache_bytes // self.cache_tokens)

    @property
    def has_checkpoints(self) -> bool:
        """Whether the model has state that cannot be rewound: a recurrence or a sliding window."""
        return self.checkpoint_tokens > 0


@dataclass(frozen=True, kw_only=True)
class _Footprint:
    """What one rank's part of a model takes, in bytes."""

    token: int
    checkpoint: int
    fixed: int  # the weights, and every lane's live state

    @staticmethod
    def of(spec: ModelSpec, dtype: Dtype, lanes: int) -> "_Footprint":
        itemsize = _ITEMSIZE[dtype]
        checkpoint = spec.checkpoint_bytes(itemsize)
        return _Footprint(
            token=spec.token_bytes(itemsize),
            checkpoint=checkpoint,
            fixed=spec.weight_bytes(itemsize) + lanes * checkpoint,
        )

    @property
    def overhead(self) -> int:
        """What a lone request needs beside its tokens: two checkpoints, each rounded up."""
        if not self.checkpoint:
            return 0
        return 2 * (self.checkpoint + CAPACITY_STEP * self.token)

    def cache_for(self, ctx: int) -> int:
        """The smallest cache that holds a context of this length."""
        return round_up(ctx, CAPACITY_STEP) * self.token + self.overhead

    def longest_context(self, cache_bytes: int) -> int:
        tokens = (cache_bytes - self.overhead) // self.token
        return tokens // CAPACITY_STEP * CAPACITY_STEP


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
    if slides:
        _check_slide(spec, deterministic)
    sharding = Sharding(spec, tp_size)
    spec = sharding.local
    device = _one_rank(device, tp_size)
    if deterministic:  # saved states then depend on the context, which must not vary between starts
        device = replace(device, taken_bytes=0)
    dtype = dtype or _default_dtype(spec, device)
    _check_fit(sharding, device, dtype=dtype, lanes=lanes, cache_bytes=cache_bytes or 0)
    footprint = _Footprint.of(spec, dtype, lanes)
    if cache_bytes is None:
        cache_bytes = _default_cache_bytes(spec, device, footprint, ctx)
        if footprint.longest_context(cache_bytes) < CAPACITY_STEP:
            raise StartupError(
                f"the model needs {show_bytes(footprint.fixed)} of the"
                f" {show_bytes(device.free_bytes)} that is free, which leaves no room for a cache:"
                " use it in fewer bits, or a smaller model"
            )
    ctx = _context(spec, footprint, cache_bytes, ctx)
    widths: tuple[int, ...] = (1,)
    if speculates(speculate, deterministic):
        widths = check_widths(spec, device.kind, by_cost=speculate == "auto")
    return Limits(
        ctx=ctx,
        lanes=lanes,
        chunk=_chunk(spec, device, ctx, deterministic),
        dtype=dtype,
        cache_bytes=cache_bytes,
        cache_tokens=cache_bytes // footprint.token,
        checkpoint_tokens=round_up(footprint.checkpoint, footprint.token) // footprint.token,
        draft=widths[-1] - 1,
        drafts_from_head=spec.mtp,
        drafts_by_cost=speculate == "auto" and not deterministic,
        narrow_checks=widths[:-1],
        most_checked=MOST_CHECKED_TOKENS[device.kind],
        deterministic=deterministic,
        lookahead=device.asynchronous and not deterministic,
        slides=slides,
        tp_size=tp_size,
    )


def resident_bytes(spec: ModelSpec, limits: Limits) -> int:
    """What one rank holds between steps, with a full cache."""
    local = Sharding(spec, limits.tp_size).local
    return _Footprint.of(local, limits.dtype, limits.lanes).fixed + limits.cache_bytes


def speculates(speculate: Speculate, deterministic: bool) -> bool:
    if speculate == "auto":
        return not deterministic
    return speculate != "off"


def _check_slide(spec: ModelSpec, deterministic: bool) -> None:
    """A slide moves per-token state alone, so a model with checkpoint state cannot slide."""
    if Kind.SLIDING_ATTENTION in spec.kinds:
        cause = "this model's sliding windows would keep their tokens at the old positions"
    elif Kind.COMPRESSED_ATTENTION in spec.kinds:
        cause = "this model's windows and compressed rows would keep the dropped tokens"
    elif spec.checkpoint_bytes(itemsize=1):
        cause = "this model's recurrent layers would keep the dropped tokens"
    elif deterministic:
        cause = "it is not deterministic"
    else:
        return
    raise StartupError(f"--context-shift slide is unsafe here, as {cause}: use rebuild")


def _one_rank(device: Device, tp_size: int) -> Device:
    """The device as one rank has it. Ranks on a CPU share its memory."""
    if device.count and tp_size > device.count:
        message = f"--tensor-parallel {tp_size} needs as many devices, and there are {device.count}"
        if device.kind == "cpu":
            message += f" (JAX_NUM_CPU_DEVICES={tp_size} makes virtual ones)"
        raise StartupError(message)
    if device.kind == "cpu":
        return replace(device, free_bytes=device.free_bytes // tp_size)
    return device


def _default_dtype(spec: ModelSpec, device: Device) -> Dtype:
    # Most CPUs have no bfloat16 arithmetic, and most kernels convert the weights at every step.
    if device.kind == "cpu" and 2 * spec.weight_bytes(_ITEMSIZE["float32"]) < device.free_bytes:
        return "float32"
    is_emulated = device.kind == "metal" and AppleChip.named(device.name).emulates_bfloat16
    if is_emulated and spec.stored_float16 and not spec.overflows_float16:
        return "float16"
    return "bfloat16"


def _check_fit(
    sharding: Sharding, device: Device, *, dtype: Dtype, lanes: int, cache_bytes: int
) -> None:
    """Refuse a model that leaves no memory for a cache, or less than a given `cache_bytes`."""

    def fits(local: ModelSpec) -> bool:
        return _Footprint.of(local, dtype, lanes).fixed + cache_bytes < device.free_bytes

    spec = sharding.local
    fixed = _Footprint.of(spec, dtype, lanes).fixed
    spare = device.free_bytes - fixed
    if spare >= max(cache_bytes, 1):
        return
    fixes = []
    unpacked = spec
    if spec.quantization and not spec.quantization.stored:
        unpacked = replace(spec, quantization=None)
    if not unpacked.bits:
        for bits in (8, 4):
            packed = unpacked.quantized(bits)
            if fits(packed):
                size = show_bytes(packed.weight_bytes(_ITEMSIZE[dtype]))
                fixes.append(f"--quantize {bits} ({size} of weights)")
                break
    if device.kind == "cuda":  # elsewhere, ranks share one memory
        for wider in _wider_shardings(sharding):
            if fits(wider.local):
                fixes.append(f"--tensor-parallel {wider.tp_size} (on {wider.tp_size} such cards)")
                break
    if spare > 0:
        fixes.append("a lower --cache-memory")
    if device.replicas > 1:
        fixes.append("fewer --replicas, which share this machine's memory")
    fixes.append("a smaller model")
    needs = f"the model needs {show_bytes(fixed)}"
    if sharding.tp_size > 1:
        needs = f"on each of {sharding.tp_size} ranks, {needs}"
    if cache_bytes:
        needs += f" and the cache {show_bytes(cache_bytes)}"
    raise StartupError(
        f"{needs}, but {show_bytes(device.free_bytes)} is free: use {', or '.join(fixes)}"
    )


def _wider_shardings(sharding: Sharding) -> Iterator[Sharding]:
    """Those over more of one host's cards that the model allows, from the narrowest."""
    for tp_size in range(sharding.tp_size + 1, _MOST_CARDS + 1):
        wider = Sharding(sharding.spec, tp_size)
        try:
            _ = wider.local
        except StartupError:
            continue
        yield wider


def _default_cache_bytes(
    spec: ModelSpec, device: Device, footprint: _Footprint, ctx: int | None
) -> int:
    spare = device.free_bytes - footprint.fixed
    one_context = footprint.cache_for(ctx or spec.max_positions)
    if device.kind == "metal":
        return _shared_cache_bytes(spec, device, footprint, ctx)
    share = 1 if device.workspace_is_reserved else _CACHE_SHARE[device.kind]
    cache_bytes = min(int(spare * share), _MOST_CONTEXTS * one_context)
    if device.kind != "cpu":
        return cache_bytes
    least = footprint.cache_for(ctx or min(_SHORT_CONTEXT, spec.max_positions))
    return min(cache_bytes, max(_CPU_CACHE_BYTES, least))


def _shared_cache_bytes(
    spec: ModelSpec, device: Device, footprint: _Footprint, ctx: int | None
) -> int:
    """A Mac's cache has one whole context if it can, and leaves steps and other programs theirs.

    Its working set is no hard limit, so neither stops a model from starting.
    """
    spare = device.free_bytes - footprint.fixed
    share = int(spare * _CACHE_SHARE["metal"])
    one_context = footprint.cache_for(ctx or spec.max_positions)
    cache_bytes = min(share, _MOST_CONTEXTS * one_context)
    if device.workspace_bytes is not None:
        spare -= device.workspace_bytes
        cache_bytes = min(max(cache_bytes, one_context), spare)
        short = footprint.cache_for(ctx or min(_SHORT_CONTEXT, spec.max_positions))
        cache_bytes = max(cache_bytes, min(share, short))
    # Other programs come and go, so they never cost an ample context.
    ample = footprint.cache_for(ctx or min(AMPLE_CONTEXT, spec.max_positions))
    return min(cache_bytes, max(spare - device.taken_bytes, ample))


def _context(spec: ModelSpec, footprint: _Footprint, cache_bytes: int, wanted: int | None) -> int:
    """The wanted context, or else the longest that the model and the cache allow."""
    longest = footprint.longest_context(cache_bytes)
    least = wanted or CAPACITY_STEP
    if longest < least:
        raise ContextTooLongError(
            f"a context of {least} tokens needs {show_bytes(footprint.cache_for(least))}"
            f" of cache, not {show_bytes(cache_bytes)}: raise --cache-memory or lower --ctx"
        )
    return wanted or min(spec.max_positions, longest)


def _chunk(spec: ModelSpec, device: Device, ctx: int, deterministic: bool) -> int:
    chunk = _CHUNK_TOKENS[device.kind]
    # A generic model's scores grow with the chunk, and deterministic states are saved under theirs.
    if device.kind == "metal" and not spec.generic and not deterministic:
        chunk = AppleChip.named(device.name).chunk_tokens
    chunk = min(chunk, round_up(ctx, CAPACITY_STEP))
    if deterministic:  # a chunk is then also the unit of reuse, so it is smaller
        return chunk // 4
    return chunk


def round_up(value: int, step: int) -> int:
    return (value + step - 1) // step * step


def show_bytes(count: int) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    return f"{count / 2**20:.1f} MiB"
