import os

# For tensor parallelism on a CPU. Everything else runs on the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
