"""On CUDA the cache gets what the weights and the compiled steps leave."""

from dataclasses import replace

import pytest

from tests.support.engine_checks import text
from tests.support.models import CACHE_DIR, GPU_STEPS, HYBRID, RAW, load_engine
from twinkv_common.engine import Row, run_step
from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import Device
from twinkv_jax import workspace
from twinkv_jax.mesh import Mesh
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime import startup
from twinkv_server.runtime.backends import select_backend
from twinkv_server.settings import Settings

MIB = 1 << 20


def limits_when_steps_need(nbytes, monkeypatch, **flags):
    backend = replace(
        select_backend("jax", CACHE_DIR),
        device=Device("cuda", "card", free_bytes=64 * MIB),
        measure_workspace=lambda spec, limits: nbytes,
    )
    monkeypatch.setattr(startup, "_assemble", lambda *_, limits, **__: limits)
    return startup.open_service(Settings(model=str(HYBRID), parallel=4, **flags), backend)


def test_the_cache_shrinks_by_what_the_steps_need(monkeypatch):
    roomy, tight = (limits_when_steps_need(size * MIB, monkeypatch) for size in (40, 50))
    assert roomy.cache_bytes - tight.cache_bytes == 10 * MIB


def test_a_cache_that_leaves_the_steps_no_room_is_refused(monkeypatch):
    with pytest.raises(StartupError, match="a lower --cache-memory"):
        limits_when_steps_need(40 * MIB, monkeypatch, cache_memory=30 * MIB)


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPU_STEPS)
def test_the_workspace_covers_real_steps(backend, monkeypatch):
    monkeypatch.setattr(workspace, "_MARGIN_BYTES", 0)
    monkeypatch.setattr(workspace.Kernels, "choose", lambda *_: GPU_STEPS[backend])
    engine, limits = load_engine(backend, HYBRID, mtp=True)
    spec = replace(ModelFiles.find(str(HYBRID)).spec, mtp=True)
    reserved = workspace.measure_workspace(spec, limits)

    programs = []
    run = Mesh.run

    def measured(mesh, program, *arrays, **static):
        programs.append(workspace.Memory.of(program.jitted.lower(*arrays, **static).compile()))
        return run(mesh, program, *arrays, **static)

    for lane in range(4):
        engine.start(lane, engine.open(None, 0, 512), None, RAW, [], [])
    monkeypatch.setattr(Mesh, "run", measured)
    drafted = [Row(lane, [1, 2, 3, 4], True, drafted=3) for lane in range(4)]
    peaks = []
    for rows in (drafted, [Row(0, text(256, 0), True), *drafted[1:]]):
        programs.clear()
        run_step(engine, rows)
        engine.commit({row.lane: 1 for row in rows if row.drafted})
        peaks.append(workspace.step_bytes(programs))
    assert reserved / 2 < max(peaks) <= reserved
