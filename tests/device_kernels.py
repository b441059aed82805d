"""A step of `make test-device`: each kernel for Hopper against its plain reference."""

import sys
from dataclasses import replace
from itertools import product

import jax

from tests.support.device_configs import FORMATS, PUBLISHED_MODELS, in_format, models_for
from twinkv_common.model.families import read_config
from twinkv_jax.kernels.cuda import trials
from twinkv_server.paths import cache_dir
from twinkv_server.runtime.backends import select_backend

HOPPER = "9.0"


def main(formats):
    device = select_backend("jax", cache_dir()).device
    interpret = device.kind == "cpu"
    if interpret:
        print("in Pallas's interpreter, as there is no GPU")
    elif jax.devices()[0].compute_capability != HOPPER:
        print(f"the {device.name} is not a Hopper card, so it uses none of these kernels")
        return 0
    tried = set()
    failed = False
    configs = {
        f"{model}, {name}": in_format(config, name)
        for (model, config), name in product(models_for(device.kind).items(), formats)
    }
    if not interpret:
        configs |= PUBLISHED_MODELS
    for model, config in configs.items():
        spec = replace(read_config(config), mtp=True)
        for kernel, failure in trials.run_trials(spec, "bfloat16", interpret).items():
            outcome = f"FAILED: {failure}" if failure else "ok"
            print(f"{model}: {kernel} {outcome}", flush=True)
            tried.add(kernel)
            failed = failed or bool(failure)
    for kernel in sorted(set(trials.KERNELS) - tried):
        print(f"{kernel} was not tried, as none of these has a use for it")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or FORMATS))
