"""`twinkv serve --replicas`: the replicas run on Ray, and the gateway in this process."""

import logging
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twinkv_common.errors import StartupError
from twinkv_common.model.sharding import Sharding

from ..model_files import ModelFiles
from ..settings import Settings

if TYPE_CHECKING:
    from .gateway import Gateway

log = logging.getLogger("twinkv")


@contextmanager
def cluster(settings: Settings) -> Iterator["Gateway"]:
    # Ray reads these as it is imported.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_SERVE_LOG_TO_STDERR", "0")
    replicas = settings.replicas or 1
    if not settings.ray_address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this means loopback
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        import ray
        from ray import serve

        from .gateway import Gateway
        from .replica import deployments
    except ImportError as error:
        raise StartupError(
            f"--replicas needs Ray Serve ({error}): in twinkv's folder, pip install '.[cluster]'"
        ) from error
    if settings.model and not settings.ray_address:  # what can be refused before Ray starts
        _ = Sharding(ModelFiles.find(settings.model).spec, settings.tensor_parallel).local
    with ExitStack() as stack:
        _join(ray, settings.ray_address) if settings.ray_address else _start_local(ray, stack)
        stack.callback(ray.shutdown)
        found, needed = int(ray.cluster_resources().get("GPU", 0)), settings.tensor_parallel
        if 0 < found < replicas * needed:
            raise StartupError(
                f"{replicas} replicas need {replicas * needed} GPUs, and Ray has"
                f" {found}: lower --replicas or --tensor-parallel"
            )
        log.info("starting %d replicas, on %s", replicas, "GPUs" if found else "CPUs")
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
        named = ray.util.list_named_actors(all_namespaces=True)
        was_running = any(actor["namespace"] == "serve" for actor in named)
        serve.start(proxy_location="Disabled")
        token = secrets.token_hex(4)  # a shared cluster may run other applications
        targets = [
            serve.RunTarget(one, f"twinkv-{token}-{number}", route_prefix=None)
            for number, one in enumerate(deployments(settings, needed * bool(found)))
        ]
        stack.callback(
            _remove,
            serve,
            [target.name for target in targets],
            bool(settings.ray_address) and not was_running,
        )
        try:
            handles = serve.run_many(targets)
        except RuntimeError as error:
            ours = (app for name, app in serve.status().applications.items() if token in name)
            said = [one.message for app in ours for one in app.deployments.values()]
            causes = re.findall(r"StartupError: (.*)", "\n".join(said)) or [f"{error} See above."]
            raise StartupError(f"a replica did not start: {causes[-1]}") from error
        yield Gateway(settings, handles)


def _start_local(ray: Any, stack: ExitStack) -> None:
    """Even with reporting off, Ray asks the clouds' metadata addresses which one it is on, unless
    its home has a launcher's config. So its daemons get a home with one, and the replicas ours.
    """
    home, ours = stack.enter_context(tempfile.TemporaryDirectory()), str(Path.home())
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = home
    try:
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=512 << 20,  # only requests pass through it
            runtime_env={"env_vars": {"HOME": ours}},
            logging_level=logging.WARNING,
        )
    finally:
        os.environ["HOME"] = ours


def _join(ray: Any, address: str) -> None:
    host, _, port = address.rpartition(":")
    shared = {name: os.environ[name] for name in ["TWINKV_CACHE_DIR"] if name in os.environ}
    try:
        if address != "auto":  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, runtime_env={"env_vars": shared}, logging_level=logging.WARNING)
    except (OSError, OverflowError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(f"no Ray answers at {address} ({cause}): check --ray-address") from error


def _remove(serve: Any, names: list[str], started_there: bool) -> None:
    for name in names:
        serve.delete(name, _blocking=False)
    for name in names:
        serve.delete(name)
    if started_there and not serve.status().applications:
        serve.shutdown()
