"""Products that accumulate in float32."""

from functools import partial

import jax.numpy as jnp

# Without "highest", CUDA multiplies float32 in TF32. It changes nothing for bfloat16.
einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
