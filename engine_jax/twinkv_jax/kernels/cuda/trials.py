"""Tries each Hopper kernel against its plain reference, at a model's sizes, before it is used."""

import logging
from importlib import import_module

import numpy as np

from twinkv_common.model.spec import ModelSpec

log = logging.getLogger("twinkv")

# The modules beside this one that have a `trial`. They are imported late, as Pallas is slow to.
KERNELS = (
    "decode_attention",
    "prefill_attention",
    "window_attention",
    "window_prefill",
    "packed_matmul",
    "grouped_matmul",
    "delta_chunks",
    "delta_decode",
    "sinkhorn",
)


def passing_kernels(spec: ModelSpec, dtype: str, interpret: bool) -> frozenset[str]:
    log.info("trying the kernels for Hopper; TWINKV_KERNELS=xla does without them")
    failures = run_trials(spec, dtype, interpret)
    for name, failure in failures.items():
        if failure:
            log.warning(
                "the kernel %s failed its trial (%s), so plain XLA does its work", name, failure
            )
    return frozenset(name for name, failure in failures.items() if not failure)


def run_trials(spec: ModelSpec, dtype: str, interpret: bool = False) -> dict[str, str | None]:
    """For each kernel that the model has a use for: why it failed, or None if it passed."""
    failures: dict[str, str | None] = {}
    for name in KERNELS:
        try:
            comparisons = import_module(f".{name}", __package__).trial(
                spec, dtype, interpret=interpret
            )
            if not comparisons:
                continue
            failures[name] = None
            for ours, expected, tolerance in comparisons:
                error = np.abs(
                    np.asarray(ours, np.float32) - np.asarray(expected, np.float32)
                ).max()
                if not error <= tolerance:  # NaN fails too
                    failures[name] = f"its result is off by {error:.3g}"
        except Exception as error:  # Pallas, XLA and the driver each refuse in their own way
            first_line = str(error).partition("\n")[0]
            failures[name] = f"{type(error).__name__}: {first_line[:160]}"
    return failures
