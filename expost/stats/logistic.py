"""Logistic regression on soft labels, with lower bounds and an L2 penalty."""

import numpy as np

from expost.stats.arrays import Floats, sigmoid


def fit_logistic(
    features: Floats,
    labels: Floats,
    prior: Floats,
    lower_bounds: Floats | None = None,
    l2_penalty: float = 1.0,
) -> Floats:
    """Return the maximum a posteriori weights of a logistic regression.

    Args:
        features: The design matrix, [row, feature].
        labels: One target in [0, 1] per row.
        prior: The mean of the normal prior on the weights, and their initial value.
        lower_bounds: The minimum of each weight.
        l2_penalty: The precision of the prior.
    """
    from scipy.optimize import Bounds, minimize

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        logits, offset = features @ weights, weights - prior
        loss = np.sum(np.logaddexp(0, logits) - labels * logits) + l2_penalty * offset @ offset / 2
        return float(loss), features.T @ (sigmoid(logits) - labels) + l2_penalty * offset

    bounds = None if lower_bounds is None else Bounds(lower_bounds, np.inf)
    return np.asarray(minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds).x)
