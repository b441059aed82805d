"""An H100 as XLA's compiler sees one. It needs JAX's CUDA plugin, but no device or driver."""

from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

from twinkv_jax.dry_run import Call, abstract

BYTES_PER_SECOND = 3_352_320_000_000
MEMORY_BYTES = 84_942_979_072

_CONFIG = f"""
platform_name: "CUDA"
device_description_str: "H100"
dnn_version_info {{ major: 9 minor: 10 patch: 0 }}
gpu_device_info {{
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_block_limit: 1024
  threads_per_warp: 32
  threads_per_core_limit: 2048
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  memory_bandwidth: {BYTES_PER_SECOND}
  l2_cache_size: 52428800
  device_memory_size: {MEMORY_BYTES}
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
}}
"""


def compile_call(call: Call) -> Any:
    return compile_for_h100(call.program.jitted, *call.arrays, **call.static)


def compile_for_h100(jitted: Any, *arrays: Any, **static: Any) -> Any:
    """Only the shapes and types of the arrays are read."""
    placed = jax.tree.map(lambda array: abstract(array.shape, array.dtype, _placement()), arrays)
    return jitted.lower(*placed, **static).compile()


@cache
def _placement() -> jax.sharding.Sharding:
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_CONFIG, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])
