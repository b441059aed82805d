"""What can be known of the GPU path with no GPU, at the 27B hybrid's shapes."""

import jax
import pytest

from tests.engines.abstract import SPEC, programs
from twinkv_jax.kernels import Kernels

GPU = Kernels(cpu=False, block=4096)
LONG = 102_400
DECODE, PREFILL, DRAFTS = (4, 1), (1, 2048), (4, 4)
STEPS = {
    **dict.fromkeys(["begin", "project", "guess", "copy", "save", "restore"], (DECODE,)),
    **dict.fromkeys(["verify", "replay"], (DRAFTS,)),
    **dict.fromkeys(["layers", "follow"], (DECODE, PREFILL)),
}


def for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("name", "shape", "bits"),
    [(name, shape, None) for name in STEPS for shape in STEPS[name]]
    + [("layers", (1, 1), 4), ("layers", PREFILL, 8), ("begin", DECODE, 4)],
)
def test_each_step_lowers_for_cuda_and_donates_its_cache(name, shape, bits):
    traced, updated = programs(SPEC.quantized(bits), GPU, LONG, *shape)[name]()
    text = for_cuda(traced)
    assert text.count("tf.aliasing_output") == len(jax.tree.leaves(updated))
    assert "twinkv_" not in text, "a CPU kernel is in the GPU's program"
    assert f"x{LONG}x" not in text, "something is as long as the context"


def test_prefill_lowers_to_cudnn_where_that_is_supported(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    traced, _ = programs(SPEC, GPU._replace(fused=True), LONG, *PREFILL)["layers"]()
    assert "dot_product_attention_fwd" in str(traced.jaxpr)
    assert "2048x6x4096xf32" not in for_cuda(traced), "the scores are formed"


@pytest.mark.parametrize(
    ("name", "shape"), [("layers", DECODE), ("layers", PREFILL), ("verify", DRAFTS)]
)
def test_once_compiled_the_cache_is_aliased_and_temporaries_ignore_the_context(name, shape):
    temporaries = []
    for ctx in (8192, LONG):
        traced, updated = programs(SPEC, GPU, ctx, *shape)[name]()
        memory = traced.lower().compile().memory_analysis()
        assert memory.alias_size_in_bytes == sum(
            leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(updated)
        )
        temporaries.append(memory.temp_size_in_bytes)
    # Only the block table grows, by 4 bytes a page. One layer's keys would be 400 MiB.
    assert temporaries[1] - temporaries[0] < 64 << 10
