"""Array type aliases, and numerically safe sigmoid and logit functions."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

EPSILON = 1e-7


def sigmoid(logits: ArrayLike) -> Floats:
    """Return `1 / (1 + exp(-logits))`, without overflow for very negative logits."""
    return 1 / (1 + np.exp(-np.maximum(logits, -700.0)))


def logit(probabilities: ArrayLike) -> Floats:
    """Return the log-odds of `probabilities`, clipped to `[EPSILON, 1 - EPSILON]`."""
    clipped = np.minimum(np.maximum(probabilities, EPSILON), 1 - EPSILON)
    return np.log(clipped / (1 - clipped))
