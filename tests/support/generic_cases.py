"""The generic models as the parameters of tests."""

import pytest

from tests.support.generic_models import GENERIC_MODELS


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow])


# Each is a backend and a model.
GENERIC_CASES = [slow_unless(name == "olmo3", "mlx", name) for name in GENERIC_MODELS]
