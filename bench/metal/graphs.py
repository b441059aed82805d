"""Makes MLX on a CPU build the graph that Metal would get, and counts the nodes of a graph.

On a CPU, `mx.fast` and mlx-lm's delta rule expand into many small operations, where Metal has one
kernel. Here each such call still computes its result, but is marked, so that it counts as one node.
twinkv and stock mlx-lm call the same marked functions.
"""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.models import deepseek_v41, gated_delta

from twinkv_common.model.apple_chips import AppleChip
from twinkv_mlx import dispatch

from .models import USUAL_CHIP

_MARK = mx.array(0)  # the last input of a node that stands for a kernel
_MARK_NAME = "one_kernel"
# In the DOT format, an operation's name is a number, and an array's is in quotes.
_INPUT_EDGE = re.compile(r'^"(\w+)" -> (\d+)$', re.MULTILINE)
_OUTPUT_EDGE = re.compile(r'^(\d+) -> "(\w+)"$', re.MULTILINE)


@contextmanager
def as_on_metal() -> Iterator[None]:
    attention = _attention(mx.fast.scaled_dot_product_attention)
    with (
        patch.object(dispatch, "metal_chip", lambda: AppleChip.named(USUAL_CHIP)),
        patch.object(mx.fast, "rms_norm", _as_one_kernel(mx.fast.rms_norm)),
        patch.object(mx.fast, "rope", _as_one_kernel(mx.fast.rope)),
        patch.object(mx.fast, "scaled_dot_product_attention", attention),
        patch.object(gated_delta, "gated_delta_ops", _as_one_kernel(gated_delta.gated_delta_ops)),
        patch.object(deepseek_v41, "_sinkhorn", _as_one_kernel(deepseek_v41._sinkhorn)),
        patch.object(mx, "gather_mm", _as_one_kernel(_in_float32(mx.gather_mm))),
    ):
        yield


def count_nodes(arrays: list[mx.array]) -> int:
    """The operations that these arrays still need. Views, such as reshapes, count too."""
    # MLX takes at most 1,024 named arrays, so one more node stands for them all.
    root = mx.depends(mx.array(0), arrays)
    file = io.StringIO()
    mx.export_to_dot(file, root=root, **{_MARK_NAME: _MARK})
    inputs = defaultdict(list)
    outputs = defaultdict(list)
    producers = {}
    for name, node in _INPUT_EDGE.findall(file.getvalue()):
        inputs[node].append(name)
    for node, name in _OUTPUT_EDGE.findall(file.getvalue()):
        outputs[node].append(name)
        producers[name] = node
    needed = set()
    names = ["root"]
    while names:
        node = producers.get(names.pop())
        if node is None or node in needed:
            continue
        needed.add(node)
        if _MARK_NAME in inputs[node]:
            # Its first inputs are the CPU's results, and the rest are the kernel's arguments.
            names += inputs[node][len(outputs[node]) :]
        else:
            names += inputs[node]
    return len(needed) - 1


def _as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def marked(*arguments: Any, **keywords: Any) -> Any:
        results = function(*arguments, **keywords)
        arrays = [each for each in (*arguments, *keywords.values()) if isinstance(each, mx.array)]
        return mx.depends(results, [*arrays, _MARK])

    return marked


def _in_float32(product: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """The CPU multiplies unpacked experts, such as an MTP head's, in no other type."""

    def widened(x: mx.array, weights: mx.array, **options: Any) -> mx.array:
        return product(x.astype(mx.float32), weights.astype(mx.float32), **options).astype(x.dtype)

    return widened


def _attention(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """A call that Metal would not fuse expands there as it does here."""
    fused: Callable[..., mx.array] = _as_one_kernel(function)

    def attend(
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        force_fused: bool = False,  # which the CPU refuses
        **options: Any,
    ) -> mx.array:
        _, heads, count, head_dim = queries.shape
        has_kernel = dispatch.has_fused_attention(
            count, head_dim, heads // keys.shape[1], queries.itemsize
        )
        if has_kernel and (force_fused or not dispatch.must_force_fused(count, head_dim)):
            return fused(queries, keys, values, **options)
        return function(queries, keys, values, **options)

    return attend
