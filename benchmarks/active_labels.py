"""Does choosing the rows to label reach random labelling's log loss with 2/3 of the labels?

The scorer is a logistic head on a frozen MiniLM of three layers, which makes many seeds and rounds
affordable. Every method starts from the same random labels, of which a fixed part chooses the
penalty and calibrates.
"""

import argparse

import numpy as np
import torch
from common import WORK_DIRECTORY, choose_size
from scipy.special import expit, xlogy
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from small_sets import CRITERION_BY_SET, ENCODER, get_labels, read_splits
from transformers import AutoModel, AutoTokenizer

from expost.cli.output import print_metrics
from expost.scorer.calibration.rows import get_prompt_indices
from expost.stats import intervals, metrics
from expost.stats.calibration import fit_calibrator

LAYER_COUNT, MAX_LENGTH, BATCH_SIZE, FEATURE_COUNT = choose_size(3, 1), 96, 64, choose_size(192, 8)
POOL_SIZE, CALIBRATION_COUNT = choose_size((4000, 100), (70, 20))
# The total number of labels after each round. The first round is random.
LABEL_COUNTS = choose_size((200, 300, 400, 600, 900, 1350), (40, 50, 60))
COMPARED_COUNTS = choose_size([(400, 600), (600, 900), (900, 1350)], [(50, 60)])
PENALTIES = (1, 1 / 4, 1 / 16)


@torch.no_grad()
def embed_rows(rows):
    """Return the mean hidden state of each row's prompt, joined with that of its completion."""
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    model = AutoModel.from_pretrained(ENCODER, num_hidden_layers=LAYER_COUNT).eval()
    features = np.empty((len(rows), 2 * model.config.hidden_size))
    order = np.argsort([len(row.prompt) + len(row.completion) for row in rows])
    for indices in np.array_split(order, len(rows) // BATCH_SIZE):
        texts = [(rows[index].prompt, rows[index].completion) for index in indices]
        inputs = tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"
        )
        is_completion = inputs.token_type_ids
        masks = torch.stack([1 - is_completion, is_completion], 1) * inputs.attention_mask[:, None]
        means = masks / masks.sum(2, keepdim=True).clamp(min=1) @ model(**inputs).last_hidden_state
        features[indices] = means.flatten(1)
    return features


def get_or_compute_features(name, rows):
    """Return the principal components of the pool and validation rows, with a mean norm of 1."""
    if not (path := WORK_DIRECTORY / f"active-{name}.npy").exists():
        np.save(path, embed_rows(rows))
    embeddings = np.load(path)
    features = PCA(FEATURE_COUNT, random_state=0).fit(embeddings[:POOL_SIZE]).transform(embeddings)
    return features / np.linalg.norm(features, axis=1).mean()


def choose_random(features, head, labelled, available, count, rng):
    return available[:count]


def choose_uncertain(features, head, labelled, available, count, rng):
    return available[np.argsort(np.abs(head.decision_function(features[available])))[:count]]


def choose_diverse(features, head, labelled, available, count, rng):
    """Run k-means++ seeding on the gradients that the predicted labels would give (BADGE)."""
    scores = head.predict_proba(features[available])[:, 1]
    gradients = (scores - scores.round())[:, None] * features[available]
    squared_norms = np.square(gradients).sum(1)
    distances, chosen = squared_norms, []
    for _ in range(count):
        chosen.append(index := rng.choice(len(available), p=distances / distances.sum()))
        new_distances = squared_norms + squared_norms[index] - 2 * gradients @ gradients[index]
        distances = np.minimum(distances, new_distances.clip(0))
        distances[index] = 0
    return available[chosen]


def choose_informative(features, head, labelled, available, count, rng):
    """Greedily minimize the pool's expected log loss under the head's Laplace approximation."""
    scores = head.predict_proba(features)[:, 1]
    weighted = np.sqrt(scores * (1 - scores))[:, None] * features
    precision = weighted[labelled].T @ weighted[labelled] + np.eye(FEATURE_COUNT) * head.alpha
    rows = weighted[available]
    covariance, fisher = np.linalg.inv(precision), weighted.T @ weighted
    variances = np.einsum("ij,ij->i", rows @ covariance, rows)
    gains = np.einsum("ij,ij->i", rows @ (covariance @ fisher @ covariance), rows)
    chosen = []
    for _ in range(count):
        chosen.append(index := np.argmax(gains / (1 + variances)))
        # A label is a rank-one update of the covariance (Sherman-Morrison).
        direction = covariance @ rows[index] / np.sqrt(1 + variances[index])
        overlaps = rows @ direction
        cross_terms = rows @ (covariance @ (fisher @ direction))
        gains += overlaps * (overlaps * (direction @ fisher @ direction) - 2 * cross_terms)
        gains[index] = -np.inf
        variances -= overlaps**2
        covariance -= np.outer(direction, direction)
    return available[chosen]


METHODS = {
    "random": choose_random,
    "uncertain": choose_uncertain,
    "diverse": choose_diverse,
    "informative": choose_informative,
}


def fit_head(features, labels, labelled, calibration):
    """Return the head whose penalty gives the lowest log loss on the calibration rows."""
    heads = [
        LogisticRegression(alpha=penalty).fit(features[labelled], labels[labelled])
        for penalty in PENALTIES
    ]
    return min(
        heads,
        key=lambda head: metrics.compute_log_loss(
            expit(head.decision_function(features[calibration])), labels[calibration]
        ),
    )


def simulate_labelling(choose, features, labels, seed):
    """Return the loss of each validation row after each round, by the number of labels."""
    rng = np.random.default_rng(seed)
    calibration, labelled, available = np.split(
        rng.permutation(POOL_SIZE), [CALIBRATION_COUNT, LABEL_COUNTS[0]]
    )
    losses = {}
    for count, next_count in zip(LABEL_COUNTS, [*LABEL_COUNTS[1:], None], strict=True):
        head = fit_head(features, labels, labelled, calibration)
        logits = head.decision_function(features)
        calibrator = fit_calibrator(logits[calibration], labels[calibration], calibration)
        scores, expected = calibrator(logits[POOL_SIZE:]), labels[POOL_SIZE:]
        losses[count] = -xlogy(expected, scores) - xlogy(1 - expected, 1 - scores)
        if next_count:
            chosen = choose(
                features[:POOL_SIZE], head, labelled, available, next_count - count, rng
            )
            labelled = np.concatenate([labelled, chosen])
            available = available[~np.isin(available, chosen)]
    return losses


def measure_set(name, seed_count):
    pool, validation = read_splits(name, POOL_SIZE)
    features, labels = (
        get_or_compute_features(name, pool + validation),
        get_labels(pool + validation),
    )
    prompt_ids = get_prompt_indices(validation)
    losses, table = {}, {}
    for method, choose in METHODS.items():
        runs = [simulate_labelling(choose, features, labels, seed) for seed in range(seed_count)]
        # Each value is [seed, validation row].
        losses[method] = {count: np.array([run[count] for run in runs]) for count in LABEL_COUNTS}
        table[method] = {
            f"log loss at {count}": f"{loss.mean():.3f}" for count, loss in losses[method].items()
        }
        for count, random_count in COMPARED_COUNTS:
            differences = losses[method][count] - losses["random"][random_count]
            estimate = intervals.estimate_clustered_mean(differences.mean(0), prompt_ids)
            estimate = intervals.add_seed_variance(differences.mean(1), estimate)
            table[method][f"at {count} minus random at {random_count}"] = f"{estimate:+.3f}"
    print(f"{name}, {len(validation):,} validation rows, {seed_count} seeds")
    print_metrics(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=choose_size(12, 2))
    seed_count = parser.parse_args().seeds
    for set_name in CRITERION_BY_SET:
        measure_set(set_name, seed_count)
