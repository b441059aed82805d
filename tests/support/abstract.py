"""The 27B hybrid as shapes alone, and every program of the JAX engine over them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from tests.support.configs import CONFIG_27B
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.spec import ModelSpec
from twinkv_jax import cache, model, mtp
from twinkv_jax.mesh import Mesh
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
    """By name: the program, its arguments, and the part of the cache that it updates in place."""
    w, pages, net = weights(spec), ctx // cache.PAGE, (spec, kernels)
    held = cache.empty_cache.eval_shape(spec, 2 * pages, 4, 2)
    batch = model.Batch(*[integers(rows)] * 3, integers(rows, pages))
    tokens, x = integers(rows, width), Shape((rows, width, spec.width), jnp.float32)
    pools = [layer for layer in held if isinstance(layer, cache.KvPool)]
    live = [layer for layer in held if not isinstance(layer, cache.KvPool)]
    saved = integers(-(-spec.checkpoint_bytes(2) // (cache.PAGE * spec.token_bytes(2))))
    head, layers = w._replace(layers=[]), (w.layers[:4], held[:4], x, batch)
    gates = Shape((rows, width, spec.delta.value_heads), jnp.float32)
    inputs = [
        model.Recurrence(Shape((rows, width, spec.delta.conv_width), jnp.uint16), gates, gates)
    ] * 3
    return {
        "begin": (
            model.begin,
            (kernels, w.embedding, integers(rows, width + 3 + pages), width),
            [],
        ),
        "layers": (model.run_layers, (*net, False, *layers), held[:4]),
        "verify": (model.run_layers, (*net, True, *layers), held[:4]),
        "replay": (model.replay, (*net, w.layers[:3], held[:3], inputs, batch), held[:3]),
        "project": (model.project, (kernels, 1e-6, w.norm, w.head, x), []),
        "follow": (mtp.follow, (*net, head, *held[-2:], tokens, x, batch), held[-2]),
        "guess": (mtp.guess, (*net, 3, head, *held[-2:], tokens, batch), held[-2]),
        "copy": (cache.copy_page, (pools, integers(), integers()), pools),
        "save": (cache.save_lane, (pools, live, integers(), saved), pools),
        "restore": (cache.restore_lane, (pools, live, integers(), saved), live),
    }


def trace(name, spec, kernels, ctx, shape, tp_size=1):
    """The traced program, and one device's part of what it updates in place."""
    mesh = Mesh(Sharding(spec, tp_size))
    kernels = kernels._replace(spread=tp_size > 1)
    program, arguments, updated = programs(mesh.sharding.local, kernels, ctx, *shape)[name]
    if tp_size == 1:
        return program.trace(*arguments), updated

    def on_all(leaf):
        if not isinstance(leaf, Shape):
            return leaf
        return Shape(
            (tp_size * leaf.shape[0], *leaf.shape[1:]), leaf.dtype, sharding=mesh.placement
        )

    arguments = jax.tree.map(on_all, arguments)
    return mesh.spread(program, *arguments).trace(*arguments), updated
