"""From flags to a running service: the quick checks first, then the weights."""

import logging
from dataclasses import replace
from pathlib import Path

from twinkv_common.engine import Engine
from twinkv_common.errors import StartupError
from twinkv_common.history.planner import Planner
from twinkv_common.model.sizing import show_bytes, size_for, speculates

from ..disk.binding import binding, precision
from ..disk.folder import Folder
from ..disk.quota import states_folder
from ..disk.records import Records
from ..disk.states import States
from ..model_files import SMALL_MODEL, ModelFiles, tensor_names
from ..paths import cache_dir
from ..settings import Settings
from ..templates.jinja import template_source
from .backends import Backend
from .model import Model
from .service import Service
from .worker import Worker

log = logging.getLogger("twinkv")

_GPU_MODEL = "Qwen/Qwen3.5-2B"


def find_model(settings: Settings, backend: Backend) -> ModelFiles:
    files = ModelFiles.find(
        settings.model or (SMALL_MODEL if backend.device.kind == "cpu" else _GPU_MODEL)
    )
    if generic := files.spec.generic:
        if not backend.measure:
            raise StartupError(
                f"{generic.refusal} by the {backend.name} engine: use a Llama, Mistral or Qwen"
                " model, or --backend mlx"
            )
        files = replace(files, spec=backend.measure(files.folder, files.spec))
    return replace(files, spec=files.spec.quantized(settings.quantize))


def choose_drafts(settings: Settings, files: ModelFiles) -> tuple[list[Path], bool]:
    """The weight files, and whether drafts come from an MTP head in them."""
    weights = [*files.weights(), *filter(None, [settings.mtp_head])]
    searched = weights[-1:] if settings.mtp_head else weights
    found = any(name.endswith("mtp.fc.weight") for path in searched for name in tensor_names(path))
    found &= files.spec.delta is not None
    if not found and (settings.speculate == "mtp" or settings.mtp_head):
        raise StartupError(
            f"{settings.mtp_head or files.name} has no Qwen3.5 MTP head"
            " (MLX conversions drop it): use"
            " --speculate ngram, or give a file with the original's mtp.* tensors as --mtp-head"
        )
    drafts = speculates(settings.speculate, settings.deterministic)
    return weights, found and drafts and settings.speculate != "ngram"


def open_service(settings: Settings, backend: Backend, replica: int | None = None) -> Service:
    files, slides = find_model(settings, backend), settings.context_shift == "slide"
    sizes = backend.device, settings.parallel, settings.dtype, settings.ctx, settings.cache_memory
    modes = settings.speculate, settings.deterministic, slides, settings.tensor_parallel
    size_for(files.spec, *sizes, *modes)  # before the weights download
    model = Model.load(files, settings.chat_template)
    weights, mtp = choose_drafts(settings, files)
    spec = replace(files.as_stored(weights), mtp=mtp)
    model, limits = replace(model, spec=spec), size_for(spec, *sizes, *modes)
    limits = replace(limits, archives=bool(settings.disk_cache) and not spec.generic)
    form = precision(
        spec,
        limits,
        f"{backend.name} {backend.device.name}" + f" x{limits.tp_size}" * (limits.tp_size > 1),
    )
    folder = _open_folder(settings, files, weights, form) if limits.archives else None
    sizes_saved = spec.token_bytes(limits.itemsize), spec.checkpoint_bytes(limits.itemsize)
    records, states = (Records(folder), States(folder, *sizes_saved)) if folder else (None, None)
    planner = Planner(
        limits, settings.history, settings.transient_tag, settings.context_shift, records
    )
    log.info(
        "backend %s on %s, serving %s in %s",
        backend.name,
        backend.device.name,
        model.name,
        limits.dtype + (f", {spec.bits}-bit" if spec.bits else ""),
    )
    log.info(
        "context %d tokens, cache %s, parallel %d, history %s",
        limits.ctx,
        show_bytes(limits.cache_bytes),
        limits.lanes,
        planner.history,
    )
    drafts = "off" if not limits.draft else "mtp" if mtp else "ngram"
    log.info(
        "context shift %s, speculation %s%s",
        settings.context_shift,
        drafts,
        ", deterministic" * limits.deterministic,
    )
    if (
        settings.context_shift == "rebuild"
        and not planner.prepares_cuts
        and not limits.deterministic
    ):
        log.warning("the cache holds under two contexts, so no cut is prepared while idle")
    if slides and not planner.prepares_cuts:
        log.warning("the cache holds under two contexts, so a slide may have to recompute")
    if limits.tp_size > 1:
        log.info("tensor parallel over %d ranks, each with a cache of that size", limits.tp_size)
    if spec.generic:
        log.warning(
            "this model runs on mlx-lm's own code, so it lacks speculation, slide, the disk cache,"
            " tensor parallelism, and batching of requests"
        )
    if settings.mtp_head and not mtp:
        log.warning("--mtp-head is not used under these flags")
    if not model.template:
        log.warning("this model has no chat template: chat needs --chat-template")

    def make_engine() -> Engine:
        engine = backend.load(weights, spec, limits)
        log.info("weights loaded; compiling")
        engine.warm_up()
        return engine

    worker = Worker(make_engine, limits, states)
    return Service(
        model,
        limits,
        backend,
        planner,
        worker,
        settings.thinking,
        settings.max_queue,
        folder,
        replica,
    )


def _open_folder(settings: Settings, files: ModelFiles, weights: list[Path], form: str) -> Folder:
    template, root = (
        template_source(files, settings.chat_template) or "",
        states_folder(cache_dir()),
    )
    name = binding(files.folder, weights, template, form, cache_dir() / "digests")
    log.info("disk cache of up to %s in %s", show_bytes(settings.disk_cache), root)
    about = {"model": files.name, "precision": form}
    return Folder(root, name, about, settings.disk_cache, settings.disk_rate)
