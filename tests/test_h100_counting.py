"""What `make h100` counts in a compiled program, on programs small enough to count by hand."""

import pytest

from bench.h100 import hlo
from bench.h100.counting import Cost, Counter
from bench.h100.load import Load

CALLED = """
%write_row (pool: f32[100,8], row: f32[1,8], at: s32[]) -> f32[100,8] {
  %pool = f32[100,8]{1,0} parameter(0)
  %row = f32[1,8]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %written = f32[100,8]{1,0} dynamic-update-slice(%pool, %row, %at, %at)
}

%double (x: f32[1,8]) -> f32[1,8] {
  %x = f32[1,8]{1,0} parameter(0)
  ROOT %doubled = f32[1,8]{1,0} add(%x, %x)
}

%go_on (y: f32[1,8]) -> pred[] {
  %y = f32[1,8]{1,0} parameter(0)
  ROOT %yes = pred[] constant(true)
}
"""
LOOP = "f32[1,8]{1,0} while(%row), condition=%go_on, body=%double"


def cost_of(instruction):
    entry = f"""
ENTRY %main (pool: f32[100,8], row: f32[1,8], at: s32[]) -> f32[] {{
  %pool = f32[100,8]{{1,0}} parameter(0)
  %row = f32[1,8]{{1,0}} parameter(1)
  %at = s32[] parameter(2)
  ROOT %result = {instruction}
}}
"""
    return Counter(hlo.parse(CALLED + entry), Load(rows=1, context=1, experts=0)).total()


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("bf16[100,8]{1,0} convert(%pool)", Cost(kernels=1, nbytes=3200 + 1600)),
        ("f32[800]{0} bitcast(%pool)", Cost()),
        ("f32[1,8]{1,0} dynamic-slice(%pool, %at, %at)", Cost(kernels=1, nbytes=32 + 4 + 32)),
        (
            "f32[100,8]{1,0} fusion(%pool, %row, %at), kind=kLoop, calls=%write_row",
            Cost(kernels=1, nbytes=32 + 4 + 32),
        ),
        (LOOP + ', backend_config={"known_trip_count":{"n":"5"}}', Cost(kernels=5, nbytes=5 * 64)),
        (LOOP, Cost(kernels=1, nbytes=64, host_waits=2)),
        (
            "f32[1,8]{1,0} conditional(%at, %row, %row), branch_computations={%double, %double}",
            Cost(kernels=1, nbytes=64, host_waits=1),
        ),
    ],
)
def test_the_cost_of_an_instruction(instruction, expected):
    assert cost_of(instruction) == expected


def test_a_kernel_whose_reads_nobody_has_derived_is_not_taken_as_free():
    with pytest.raises(LookupError):
        cost_of('f32[1,8]{1,0} custom-call(%pool), custom_call_target="mosaic_gpu_v2"')
