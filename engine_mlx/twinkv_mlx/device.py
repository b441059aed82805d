"""The device that MLX will use."""

import mlx.core as mx

from twinkv_common.model.sizing import Device


def find_device(host_free_bytes: int) -> Device:
    if not mx.metal.is_available():
        return Device("cpu", "the CPU", host_free_bytes)
    # macOS pages other programs out on demand, so the limit is what Metal lets us wire.
    info = mx.device_info()
    return Device("metal", str(info["device_name"]), int(info["max_recommended_working_set_size"]))


def peak_bytes() -> int:
    return mx.get_peak_memory()
