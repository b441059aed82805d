"""Small models with random weights that can be served over HTTP."""

import shutil

from tests.support.generic_models import SMALL, save_random_weights
from tests.support.models import HYBRID

__all__ = ["REQUEST", "SMALL", "random_model"]

# The bias rules out control and byte tokens, so that a reply is text that replays as it came.
REQUEST = {
    "max_tokens": 4,
    "logprobs": True,
    "logit_bias": dict.fromkeys(map(str, range(300)), -100),
}


def random_model(folder, model_type, options):
    """A model that mlx-lm's own classes make, with the tiny hybrid's tokenizer."""
    shutil.copytree(HYBRID, folder)
    return save_random_weights(folder, model_type, options)
