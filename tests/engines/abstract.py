"""The 27B hybrid as shapes alone, and every program of the JAX engine over them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from tests.common.test_sizing import CONFIG_27B
from twinkv_common.spec import ModelSpec
from twinkv_jax import cache, model, mtp
from twinkv_jax.packed import pack
from twinkv_jax.weights import Weights

SPEC = replace(ModelSpec.from_config(CONFIG_27B), mtp=True)


def integers(*shape):
    return Shape(shape, jnp.int32)


def weights(spec):
    tensors = {
        name: Shape(shape, jnp.float32 if len(shape) == 1 or "conv1d" in name else jnp.bfloat16)
        for name, shape in spec.tensor_shapes().items()
    }
    for name, packing in spec.packed_at_load().items():
        tensors[name] = pack.eval_shape(tensors[name], packing)
    return Weights.arrange(spec, tensors)


def programs(spec, kernels, ctx, rows, width):
    """By name: the traced program, and the part of the cache that it must update in place."""
    w, pages = weights(spec), ctx // cache.PAGE
    held = jax.eval_shape(lambda: cache.empty_cache(spec, 2 * pages, 4, 2))
    batch = model.Batch(*[integers(rows)] * 3, integers(rows, pages))
    tokens, x = integers(rows, width), Shape((rows, width, spec.width), jnp.float32)
    pools = [layer for layer in held if isinstance(layer, cache.KvPool)]
    live = [layer for layer in held if not isinstance(layer, cache.KvPool)]
    saved = integers(-(-spec.checkpoint_bytes(2) // (cache.PAGE * spec.token_bytes(2))))
    head, layers = w._replace(layers=[]), (w.layers[:4], held[:4], x, batch)

    def replay():
        inputs = model.run_layers.eval_shape(spec, kernels, True, *layers)[2]
        return model.replay.trace(spec, kernels, w.layers[:3], held[:3], inputs, batch), held[:3]

    return {
        "begin": lambda: (
            model.begin.trace(w.embedding, integers(rows, width + 3 + pages), width),
            [],
        ),
        "layers": lambda: (model.run_layers.trace(spec, kernels, False, *layers), held[:4]),
        "verify": lambda: (model.run_layers.trace(spec, kernels, True, *layers), held[:4]),
        "replay": replay,
        "project": lambda: (model.project.trace(kernels, 1e-6, w.norm, w.head, x), []),
        "follow": lambda: (
            mtp.follow.trace(spec, kernels, head, *held[-2:], tokens, x, batch),
            held[-2],
        ),
        "guess": lambda: (
            mtp.guess.trace(spec, kernels, 3, head, *held[-2:], tokens, batch),
            held[-2],
        ),
        "copy": lambda: (cache.copy_page.trace(pools, integers(), integers()), pools),
        "save": lambda: (cache.save_lane.trace(pools, live, integers(), saved), pools),
        "restore": lambda: (cache.restore_lane.trace(pools, live, integers(), saved), live),
    }
