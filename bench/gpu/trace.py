"""Where a GPU's time goes, from JAX's profiler."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from jax.profiler import ProfileData

_COPY_NUMBER = re.compile(r"([._]\d+)+$")  # which XLA appends to each layer's kernel


class KernelTime(NamedTuple):
    name: str
    launches: int
    seconds: float


def kernel_times(work: Callable[[], object]) -> list[KernelTime]:
    """The kernels that `work` runs, the costliest first. It must wait for them."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        [path] = Path(folder).rglob("*.xplane.pb")
        profile = ProfileData.from_file(str(path))
    durations = defaultdict(list)
    for plane in profile.planes:
        if not plane.name.startswith("/device:GPU"):
            continue
        for line in plane.lines:
            if line.name.startswith("Stream"):
                for event in line.events:
                    durations[_label(event.name, dict(event.stats))].append(event.duration_ns / 1e9)
    times = [KernelTime(name, len(each), sum(each)) for name, each in durations.items()]
    return sorted(times, key=lambda kernel: -kernel.seconds)


def _label(name: str, stats: dict[str, object]) -> str:
    """The grid tells apart the uses of one kernel."""
    grid = re.search(r"grid:(\S+)", str(stats.get("kernel_details", "")))
    return f"{_COPY_NUMBER.sub('', name)[:60]} {grid[1] if grid else ''}"
