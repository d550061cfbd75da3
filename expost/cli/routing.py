"""sample, policy, route and tune."""

import logging
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from expost.cli import options
from expost.cli.output import print_metrics, print_rows, print_table
from expost.errors import InputError

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

log = logging.getLogger(__name__)

POOL_FALLBACK_HELP = "The stronger model in the `generator` column.  [default: the better of two]"


def sample(
    prompts: options.Data,
    generator: options.GeneratorSpec,
    n: Annotated[int, Option("-n", min=1, max=1024, help="Candidates per prompt.")] = 1,
    model: options.Model = None,
    temperature: options.Temperature = None,
    retry_temperature: Annotated[
        float | None,
        Option(min=0, max=2, help="For the candidates after the greedy one.  [default: 0.8]"),
    ] = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    max_tokens: options.MaxTokens = None,
    seed: options.Seed = None,
    column: options.Column = None,
) -> None:
    """Print a pool of candidates as JSONL rows.

    With -n above 1 and no --temperature above 0, each prompt's first candidate is greedy.
    """
    from expost.data.reading import read_prompts
    from expost.generator import generator_context
    from expost.generator.pool import sample_routing_pool
    from expost.utils.progress import track_progress

    sampling = options.build_sampling(
        temperature=temperature, top_p=top_p, top_k=top_k, max_tokens=max_tokens, seed=seed
    )
    if retry_temperature is not None and (temperature or n == 1):
        raise InputError("--retry-temperature needs -n above 1, and no --temperature above 0.")
    texts = read_prompts(prompts, options.parse_column_map(column))
    with generator_context(generator, model) as opened_generator:
        for rows in track_progress(
            sample_routing_pool(opened_generator, texts, n, sampling, retry_temperature),
            "Sampling",
            len(texts),
        ):
            print_rows(rows)


def policy(
    files: Annotated[list[Path], Argument(metavar="POLICY...", help="Several are compared.")],
    scorers: Annotated[
        list[Path] | None, Option("--scorer", help="Check the criteria against this scorer.")
    ] = None,
    pools: Annotated[
        list[str] | None,
        Option("--pool", help="A labelled pool: with --scorer, or as `expost score` prints it."),
    ] = None,
    fallback_generator: Annotated[list[str] | None, Option(help=POOL_FALLBACK_HELP)] = None,
    criteria: Annotated[list[str] | None, Option(help=options.CRITERIA_HELP)] = None,
    column: options.Column = None,
    dtype: Annotated[list[str] | None, Option(help=options.DTYPE_HELP)] = None,
) -> None:
    """Check a policy and explain it. With a labelled pool, show what it achieves."""
    from expost.router.offline.compare import compare_on_pool
    from expost.router.policy.config import Policy
    from expost.router.policy.explain import explain_policy
    from expost.scorer.manifest import Manifest

    scorer = options.get_single_value("--scorer", scorers, "`expost evaluate` compares scorers.")
    pool = options.get_single_value("--pool", pools)
    fallback_model = options.get_single_value("--fallback-generator", fallback_generator)
    specs = options.parse_criteria(options.get_single_value("--criteria", criteria)) or ()
    number_format = options.get_single_value("--dtype", dtype) or "auto"
    if fallback_model and not pool:
        raise InputError("--fallback-generator names rows of a pool, so it needs --pool.")
    policies = {
        str(path): options.load_checked_policy(path, scorer) if scorer else Policy.load(path)
        for path in files
    }
    manifest = Manifest.read(scorer) if scorer else None
    criterion_names = list(manifest.criteria) if manifest else None
    for name, loaded_policy in policies.items():
        lines = explain_policy(
            loaded_policy, criterion_names, manifest.fingerprint if manifest else None
        )
        print(f"{name}:", *(f"  {line}" for line in lines), "", sep="\n")
    if pool:
        columns = options.parse_column_map(column)
        metrics = compare_on_pool(
            policies, pool, scorer, specs, columns, number_format, fallback_model
        )
        print("Per prompt, with 95% intervals. Risk is the share of shown answers that are bad.")
        print_metrics(metrics)


def route(
    data: options.Data,
    policy: options.PolicyFile,
    scorer: options.OptionalScorerDirectory = None,
    generator: Annotated[
        str | None,
        Option(help=options.GENERATOR_HELP + " Without it, the rows are the candidates."),
    ] = None,
    model: options.Model = None,
    fallback_generator: options.FallbackGeneratorSpec = None,
    fallback_model: options.FallbackModel = None,
    fallback_timeout: options.FallbackTimeout = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    max_tokens: options.MaxTokens = None,
    seed: options.Seed = None,
    column: options.Column = None,
    dtype: options.Dtype = "auto",
    scorer_url: options.ScorerUrl = None,
) -> None:
    """Decide for each prompt whether to show, escalate, refuse or clarify, and print it as JSONL.

    Without --generator, --fallback-generator names a model in the rows' `generator` column.
    """
    from expost.data.reading import read_candidates, read_prompts
    from expost.generator import generator_context
    from expost.router.offline.generators import find_fallback_model
    from expost.router.router import Router
    from expost.utils.progress import track_progress

    loaded_policy, columns = (
        options.load_checked_policy(policy, scorer),
        options.parse_column_map(column),
    )
    sampling = options.build_sampling(
        temperature=temperature, top_p=top_p, top_k=top_k, max_tokens=max_tokens, seed=seed
    )
    has_live_options = model or fallback_model or fallback_timeout is not None
    if not generator and (has_live_options or sampling.model_fields_set - {"seed"}):
        raise InputError(
            "--model, the fallback server's and the sampling options need --generator."
        )
    if fallback_generator:
        loaded_policy.check_fallback_price()
    elif generator and loaded_policy.has_fallback:
        log.warning("costs.fallback is unused without --fallback-generator.")
    prompts = read_prompts(data, columns) if generator else []
    groups = [] if generator else read_candidates(data, columns)
    row_model = (
        None if generator else find_fallback_model(loaded_policy, groups, fallback_generator)
    )
    actions: Counter[str] = Counter()
    with ExitStack() as stack:
        primary = fallback = None
        if generator:
            primary = stack.enter_context(generator_context(generator, model))
            fallback = stack.enter_context(
                options.fallback_context(fallback_generator, fallback_model, fallback_timeout)
            )
        loaded_scorer = _load_scorer(scorer, dtype, scorer_url)
        router = Router(
            loaded_scorer, loaded_policy, primary, sampling, fallback_generator=fallback
        )
        if mismatch := router.find_certificate_mismatch(router.compiled_policy):
            log.warning("Decisions will be uncertified: %s.", mismatch)
        decisions = router.route_all(prompts) if primary else router.route_rows(groups, row_model)
        for decision in track_progress(decisions, "Routing", len(prompts or groups)):
            print_rows([decision.to_dict()])
            actions[decision.action] += 1
    if router.scorer and router.scorer.truncation_stats:
        log.warning("%s", router.scorer.truncation_stats)
    log.info("Decided: %s.", ", ".join(f"{count} {name}" for name, count in actions.most_common()))


def tune(
    pool: Annotated[str, Argument(help="Labelled candidates, several for each prompt.")],
    policy: options.PolicyFile,
    out: Annotated[Path, Option(help="The tuned policy to write. A plot goes beside it.")],
    scorer: options.OptionalScorerDirectory = None,
    fallback_generator: Annotated[str | None, Option(help=POOL_FALLBACK_HELP)] = None,
    cancel: Annotated[
        bool | None,
        Option("--cancel/--no-cancel", help="Choose cancel_below.  [default: where possible]"),
    ] = None,
    criteria: options.Criteria = None,
    column: options.Column = None,
    dtype: options.Dtype = "auto",
    scorer_url: options.ScorerUrl = None,
) -> None:
    """Fit stopping to a labelled pool, guard against over-selection, and certify max_risk."""
    from expost.data.reading import group_by_prompt
    from expost.reporting.goodhart import plot_goodhart_curve
    from expost.router.offline import evaluate, tune
    from expost.router.offline.reading import read_labelled_pool
    from expost.router.policy.compiled import NULL_CRITERIA, CompiledPolicy
    from expost.router.policy.explain import explain_policy
    from expost.scorer.manifest import Manifest, read_seen_prompts
    from expost.utils.files import open_atomic

    original = options.load_checked_policy(policy, scorer)
    names = list(Manifest.read(scorer).criteria) if scorer else NULL_CRITERIA
    specs, columns = options.parse_criteria(criteria) or (), options.parse_column_map(column)
    needed = original.get_criteria_in_use(names) if scorer else None
    groups = group_by_prompt(read_labelled_pool(pool, needed, specs, columns)[0])
    loaded, seen = (
        _load_scorer(scorer, dtype, scorer_url),
        read_seen_prompts(scorer) if scorer else (),
    )
    tuned = tune.tune_policy(loaded, original, groups, seen, cancel, fallback_generator)
    tuned.policy.save(out)
    plot = out.with_name(f"{out.stem}-goodhart.svg")
    with open_atomic(plot) as file:
        plot_goodhart_curve(tuned.curve.gold, tuned.curve.proxy).savefig(file, format="svg")

    table = []
    for n, (gold, proxy) in enumerate(zip(tuned.curve.gold, tuned.curve.proxy, strict=True), 1):
        if n.bit_count() == 1:
            table.append([str(n), f"{gold}", f"{proxy:.3f}"])
    print_table(["vote of" if original.agreement else "best of", "gold", "proxy"], table)
    print()
    metrics = {}
    for name, version in {"before": original, "after": tuned.policy}.items():
        compiled = CompiledPolicy(
            version, names, held_out_scores=loaded.held_out_scores if loaded else ()
        )
        metrics[name] = evaluate.evaluate_policy(compiled, tuned.pool)
    print_metrics(metrics)
    print(
        "", *explain_policy(tuned.policy, names), *tuned.notes, f"Saved {out} and {plot}.", sep="\n"
    )


def _load_scorer(directory: Path | None, dtype: str, url: str | None) -> Scorer | None:
    if directory is None:
        if url:
            raise InputError("--scorer-url needs --scorer.")
        return None
    from expost.scorer.scorer import Scorer

    return Scorer.load(directory, dtype, url)
