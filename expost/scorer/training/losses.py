"""Strictly proper losses. Costs belong to the policy, so only a study sets class weights.

A tensor's suffix names its dimensions: n candidates, c criteria, w windows, t prefix tokens,
p pairs and u utilities.
"""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from expost.scorer.model.scorer_model import Logits
from expost.scorer.tokenization import RenderedCandidate, Window
from expost.scorer.training.config import TrainConfig, get_class_weights
from expost.scorer.training.dataset import Example, PromptGroup, flatten_groups, get_candidates

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# The weight of the model's own final score in a prefix's target. The label has the rest. A
# calibrated final score has the same expectation as the label, and a lower variance.
FINAL_SCORE_SHARE = 0.5


def compute_log_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the elementwise binary cross-entropy."""
    return binary_cross_entropy_with_logits(logits, labels, reduction="none")


def compute_brier_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return twice the elementwise squared error, which has the log loss's gradient at 0.5."""
    return 2 * (logits.sigmoid() - labels) ** 2


LOSSES: dict[str, Loss] = {"log": compute_log_loss, "brier": compute_brier_loss}


def make_pointwise_loss(config: TrainConfig) -> Loss:
    """Return the elementwise loss that `config.loss` names, with any class weights applied."""
    loss = LOSSES[config.loss]
    if (weights := get_class_weights(config)) is None:
        return loss

    def compute_weighted_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if_passed, if_failed = (loss(logits, torch.full_like(logits, y)) for y in (1, 0))
        return weights.passing * labels * if_passed + weights.failing * (1 - labels) * if_failed

    return compute_weighted_loss


def get_windows(examples: Sequence[Example]) -> list[Window]:
    """Return every window of `examples`, in the order of their candidates."""
    return [window for candidate in get_candidates(examples) for window in candidate.windows]


def min_pool_windows(
    logits_wc: torch.Tensor, candidates: Sequence[RenderedCandidate]
) -> torch.Tensor:
    """Reduce [window, criterion] to [candidate, criterion] by each candidate's minimum."""
    if len(logits_wc) == len(candidates):
        return logits_wc
    parts = logits_wc.split([len(candidate.windows) for candidate in candidates])
    return torch.stack([part.amin(0) for part in parts])


def compute_total_loss(
    logits: Logits, groups: list[PromptGroup], config: TrainConfig
) -> torch.Tensor:
    """Return the weighted sum of the final, prefix, contrast and pair losses.

    Args:
        logits: The model's output for the windows of `groups`, in order.
        groups: One microbatch.
        config: Names the loss and the weight of each term.

    Returns:
        A scalar that is summed, not averaged, over the examples.
    """
    loss, examples = make_pointwise_loss(config), flatten_groups(groups)
    candidates = get_candidates(examples)
    final_nc = min_pool_windows(logits.final, candidates)
    labels_nc = final_nc.new_tensor([row for example in examples for row in example.labels])
    has_label_nc, labels_nc = ~labels_nc.isnan(), labels_nc.nan_to_num()
    total = (loss(final_nc, labels_nc) * has_label_nc).sum()

    if logits.prefixes is not None and config.prefix_weight:
        indices_t, weights_t = _index_prefixes(candidates, final_nc.device)
        shares_n = final_nc.new_tensor(_list_final_score_shares(examples, config))
        targets_nc = labels_nc.lerp(final_nc.detach().sigmoid(), shares_n[:, None])
        per_token_tc = loss(logits.prefixes, targets_nc[indices_t]) * has_label_nc[indices_t]
        total = total + config.prefix_weight * (per_token_tc.sum(1) * weights_t).sum()

    if config.contrast_weight:
        passed_nc, failed_nc = labels_nc * has_label_nc, (1 - labels_nc) * has_label_nc
        contrast = _compute_contrast_loss(loss, final_nc, passed_nc, failed_nc, groups)
        total = total + config.contrast_weight * contrast

    return total + config.pair_weight * _compute_pair_loss(LOSSES[config.loss], final_nc, examples)


def _list_final_score_shares(examples: list[Example], config: TrainConfig) -> list[float]:
    """Return the weight of each candidate's final score in the target of its prefixes.

    It is 0 under class weights and for pairs, where another loss also moves the final score.
    """
    shares = []
    for example in examples:
        is_mixed = example.preference is None and get_class_weights(config) is None
        shares += [FINAL_SCORE_SHARE if is_mixed else 0.0] * len(example.candidates)
    return shares


def _index_prefixes(
    candidates: list[RenderedCandidate], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each prefix's candidate index and loss weight.

    A candidate's weights sum to 1, or to 0 if it has several windows.
    """
    windows = []
    for index, candidate in enumerate(candidates):
        for window in candidate.windows:
            windows.append((index, len(window.ids) - window.start, len(candidate.windows) == 1))
    indices, lengths, is_single_window = torch.tensor(windows).T
    weights = (is_single_window / lengths).repeat_interleave(lengths)
    return indices.repeat_interleave(lengths).to(device), weights.to(device)


def _compute_contrast_loss(
    loss: Loss,
    logits_nc: torch.Tensor,
    passed_nc: torch.Tensor,
    failed_nc: torch.Tensor,
    groups: list[PromptGroup],
) -> torch.Tensor | float:
    """Return the loss on which of two candidates of a prompt passed, given that exactly one did.

    For calibrated logits that probability is the sigmoid of their difference, so the loss is
    proper. The prompt's difficulty cancels out, so this term trains only the ranking.
    """
    pair_indices, start = [], 0
    for group in groups:
        if len(group) > 1 and all(example.preference is None for example in group):
            for indices in product(range(start, start + len(group)), repeat=2):
                pair_indices.append((*indices, len(group) - 1))
        start += len(get_candidates(group))
    if not pair_indices:
        return 0.0
    first, second, negative_count = torch.tensor(pair_indices, device=logits_nc.device).T
    margins_pc = logits_nc[first] - logits_nc[second]
    weights_pc = passed_nc[first] * failed_nc[second] / negative_count[:, None]
    return (weights_pc * loss(margins_pc, torch.ones_like(margins_pc))).sum()


def _compute_pair_loss(
    loss: Loss, logits_nc: torch.Tensor, examples: list[Example]
) -> torch.Tensor | float:
    """Return the Bradley-Terry loss of the examples that are pairs."""
    chosen_indices, columns, preferences, start = [], [], [], 0
    for example in examples:
        if example.preference is not None:
            chosen_indices.append(start)
            columns.append(-1 if example.criterion is None else example.criterion)
            preferences.append(example.preference)
        start += len(example.candidates)
    if not preferences:
        return 0.0
    utilities_nu, rows = _compute_utilities(logits_nc), torch.tensor(chosen_indices)
    margins = utilities_nu[rows, columns] - utilities_nu[rows + 1, columns]
    return loss(margins, margins.new_tensor(preferences)).sum()


def _compute_utilities(logits_nc: torch.Tensor) -> torch.Tensor:
    """Return the log-odds that each criterion passes, and in the last column that all do."""
    if logits_nc.shape[1] == 1:
        return logits_nc
    log_all = logsigmoid(logits_nc).sum(1, keepdim=True).clamp(max=-1e-6)
    return torch.cat([logits_nc, log_all - torch.log(-torch.expm1(log_all))], dim=1)
