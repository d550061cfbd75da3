"""The last steps of `train` and `calibrate`: fit the distribution check, test, and save."""

import logging
from pathlib import Path

from expost.data.provenance import combine_label_sources
from expost.data.records import Row, get_rows
from expost.scorer.calibration import report
from expost.scorer.distribution.fit import fit_distribution_check
from expost.scorer.scorer import Scorer
from expost.scorer.splits import Splits, get_labelled_rows, select_random_items
from expost.scorer.storage import write_manifest

log = logging.getLogger(__name__)


def finish_scorer(
    scorer: Scorer, calibration_rows: list[Row], splits: Splits, directory: Path
) -> report.Summary:
    """Complete a `directory` that holds the model of a calibrated `scorer`.

    Returns:
        The metrics of each criterion on `splits.test`.
    """
    sources = {row.label_source for row in calibration_rows}
    if set(scorer.criteria) - set(splits.criteria):
        sources.add(scorer.label_source)  # Those criteria keep their earlier calibration.
    label_source = combine_label_sources(sources)
    scorer.manifest = scorer.manifest.model_copy(update={"label_source": label_source})
    scorer.distribution_check = None
    if splits.has_distribution_check:
        items = select_random_items(splits.reference_items or splits.train + splits.calibration)
        reference_rows = [row for item in items for row in get_rows(item)]
        reads_prompt = scorer.manifest.template.reads_prompt
        scorer.distribution_check = fit_distribution_check(reference_rows, reads_prompt)
    test_rows = get_labelled_rows(splits.test, splits.criteria, splits.meaning)
    summary = report.evaluate_scorer(scorer, test_rows)
    for name, criterion in summary.items():
        criterion.judge_agreement = (splits.judge_agreements or {}).get(name)
    if scorer.truncation_stats:
        log.warning("In calibration and test: %s", scorer.truncation_stats)
    report.write_summary(summary, directory)
    write_manifest(scorer, directory, splits.seen_prompts())
    return summary
