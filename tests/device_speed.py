"""A step of `make test-device`: the speed of a server with random weights, as a client sees it."""

import json
import math
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax.numpy as jnp

from tests.support.device_configs import FORMATS, in_format, models_for
from tests.support.serving import COMMAND
from twinkv_common.errors import StartupError
from twinkv_common.model.layers import Experts
from twinkv_server.commands.bench.works import WORKS, Client
from twinkv_server.commands.child import SERVE, Child
from twinkv_server.commands.client import Remote, ReplyError
from twinkv_server.paths import cache_dir
from twinkv_server.runtime.backends import select_backend
from twinkv_server.runtime.config_only import find_files
from twinkv_server.runtime.model import Model

FLAGS = ["--random-weights", "--backend", "jax", "--dtype", "bfloat16", "--ctx", "9216"]
DECODES = ("decode", "decode-4k")
PREFILLS = ("prefill-2k", "prefill-8k")
ROUNDS = 3
REPLY_TOKENS = 128
ITEMSIZE = 2
BLOCK_BYTES = {"cpu": 1 << 28, "cuda": 1 << 32}  # far more than any cache holds
RATED_BYTES_PER_SECOND = {"NVIDIA H100 80GB HBM3": 3.35e12, "NVIDIA H200": 4.8e12}


def main(formats):
    # JAX keeps the GPU's memory until its process ends, and the servers need it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        device, measured = pool.submit(measure_bandwidth).result()
    bandwidths = {"measured": measured}
    if device.name in RATED_BYTES_PER_SECOND:
        bandwidths["rated"] = RATED_BYTES_PER_SECOND[device.name]
    model, config = next(iter(models_for(device.kind).items()))
    shown = ", ".join(f"{value / 1e9:,.0f} GB/s {how}" for how, value in bandwidths.items())
    print(f"{model} with random weights and no drafts, on {device.name} ({shown})")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for format_name in formats:
            path = Path(folder, f"{format_name}.json")
            path.write_text(json.dumps(in_format(config, format_name)))
            print(f"\n{format_name}", flush=True)
            try:
                report(str(path), bandwidths)
            except (StartupError, ReplyError) as error:
                print(f"  FAILED: {error}")
                failed = True
    return int(failed)


def measure_bandwidth():
    """The device, and the bytes a second at which it reads one large block."""
    device = select_backend("jax", cache_dir()).device
    floats = min(BLOCK_BYTES[device.kind], device.free_bytes // 2) // 4
    block = jnp.ones((floats // 4096, 4096), jnp.float32)
    best = math.inf
    for _ in range(10):
        began = time.perf_counter()
        block.max(axis=1).block_until_ready()
        best = min(best, time.perf_counter() - began)
    return device, block.nbytes / best


def report(config, bandwidths):
    doctor = subprocess.run([*COMMAND, "doctor", config, *FLAGS], capture_output=True, text=True)
    _, refused, reason = doctor.stdout.partition("cannot be served: ")
    if refused:
        print(f"  not run: {reason.splitlines()[0]}")
        return
    model = Model.load(find_files(config, random_weights=True))
    server = Child([*SERVE, config, *FLAGS, "--speculate", "off"])
    try:
        client = Client(
            Remote.at(server.url), model.tokenizer.count, REPLY_TOKENS, model.stop_tokens
        )
        for name in (*DECODES, *PREFILLS):
            figures = [WORKS[name].run(client)[0] for _ in range(ROUNDS)]
            speed = statistics.median(figure.value for figure in figures)
            line = f"  {name:11}{speed:9,.1f} tokens/s"
            if name in DECODES:
                moved = speed * decode_bytes(model.spec, figures[0].kv_tokens)
                for how, bandwidth in bandwidths.items():
                    line += f", {moved / bandwidth:.0%} of the {how} bandwidth"
            print(line, flush=True)
    finally:
        server.stop()


def decode_bytes(spec, context):
    """The least that one row's step moves: the weights it needs, its KV, and its state twice."""
    total = context * spec.token_bytes(ITEMSIZE) + 2 * spec.checkpoint_bytes(ITEMSIZE)
    feed_forward = spec.layers[0].feed_forward
    for name, weight in spec.weights.items():
        count = math.prod(weight.shape)
        if name == "embed_tokens.weight" and not spec.tied:
            count = spec.width
        elif isinstance(feed_forward, Experts) and ".switch_mlp." in name:
            count = count * feed_forward.active // feed_forward.count
        packing = spec.packings.get(name)
        each = packing.bytes_per_weight(ITEMSIZE, weight.shape[-1]) if packing else ITEMSIZE
        total += count * each
    return total


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or FORMATS))
