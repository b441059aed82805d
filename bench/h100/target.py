"""An H100 as XLA's compiler sees one. It needs JAX's CUDA plugin, but no device or driver."""

from functools import cache
from typing import Any

from jax.experimental import topologies

CARDS = 8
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


@cache
def devices() -> list[Any]:
    """One host's cards, for which programs can be compiled but not run."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_CONFIG, topology=f"1x1x{CARDS}"
    )
    return list(topology.devices)
