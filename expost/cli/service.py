"""serve, replay and shadow."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from expost.cli import options
from expost.cli.output import print_rows, print_table
from expost.cli.reviews import DEFAULT_LOG, Log, open_log
from expost.errors import InputError

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer

logger = logging.getLogger(__name__)


def serve(
    policy: Annotated[list[str], Option(metavar="[NAME=]FILE", help="One policy file or more.")],
    scorer: options.OptionalScorerDirectory = None,
    generator: Annotated[
        str | None, Option(help=f"{options.GENERATOR_HELP} Without it, only scoring is served.")
    ] = None,
    fallback_generator: options.FallbackGeneratorSpec = None,
    fallback_model: options.FallbackModel = None,
    fallback_timeout: options.FallbackTimeout = None,
    alias: Annotated[
        list[str] | None,
        Option(metavar="NAME[=POLICY]", help="Another model name, optionally tied to a policy."),
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: int = 8080,
    keys: Annotated[Path | None, Option(help="A file of keys and the policies of each.")] = None,
    log: Log = DEFAULT_LOG,
    spill_directory: Annotated[
        Path | None, Option(help="For decisions still unlogged at shutdown.")
    ] = None,
    keep_text: Annotated[bool, Option("--keep-text", help="Log the text of all requests.")] = False,
    spot_check: Annotated[
        float | None,
        Option(metavar="RATE", help="The share of shown answers to review. Keeps their text."),
    ] = None,
    max_spot_checks: Annotated[int | None, Option(help="Awaiting review.  [default: 1000]")] = None,
    webhook: Annotated[
        str | None,
        Option(
            metavar="URL",
            envvar="EXPOST_WEBHOOK_URL",
            help="Receives verdicts, signed with EXPOST_WEBHOOK_SECRET.",
        ),
    ] = None,
    shadow_scorer: Annotated[
        Path | None, Option(help="A second scorer, whose scores are only logged.")
    ] = None,
    shadow_scorer_url: Annotated[
        str | None, Option(help="A vLLM pooling server that runs the shadow scorer.")
    ] = None,
    retention_days: Annotated[float | None, Option(help="Delete older decisions.")] = None,
    observe: Annotated[bool, Option("--observe", help="Log decisions, withhold nothing.")] = False,
    trace: Annotated[bool, Option("--trace", help="Export OpenTelemetry spans.")] = False,
    max_requests: Annotated[int | None, Option(help="Routed at once.  [default: 64]")] = None,
    max_waiting: Annotated[int | None, Option(help="Queued before 429.  [default: 256]")] = None,
    max_escalations: Annotated[int | None, Option(help="Awaiting review.  [default: 1000]")] = None,
    max_body_bytes: Annotated[int | None, Option(help="[default: 4 MiB]")] = None,
    model: options.Model = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    max_tokens: options.MaxTokens = None,
    dtype: options.Dtype = "auto",
    scorer_url: options.ScorerUrl = None,
) -> None:
    """Serve OpenAI's chat API, with every answer scored and routed."""
    from expost.generator import generator_context
    from expost.monitoring.webhook import read_secret
    from expost.serving.auth import Authenticator
    from expost.serving.server import run_service
    from expost.serving.service import Service
    from expost.serving.settings import ServiceSettings

    option_values = options.drop_unset(
        scorer=scorer,
        shadow_scorer=shadow_scorer,
        policies=_parse_policy_specs(policy),
        aliases=_parse_alias_specs(alias or []),
        host=host,
        port=port,
        keys=keys,
        log=log,
        spill_directory=spill_directory,
        keep_text=keep_text,
        spot_check=spot_check,
        max_spot_checks=max_spot_checks,
        webhook=webhook,
        retention_days=retention_days,
        observe=observe,
        trace=trace,
        max_requests=max_requests,
        max_waiting=max_waiting,
        max_escalations=max_escalations,
        max_body_bytes=max_body_bytes,
    )
    settings = ServiceSettings.parse(option_values, "the options")
    sampling = options.build_sampling(
        temperature=temperature, top_p=top_p, top_k=top_k, max_tokens=max_tokens
    )
    if generator is None and (model or fallback_generator or sampling.model_fields_set):
        raise InputError("--model, --fallback-generator and the sampling options need --generator.")
    if scorer is None and (generator is None or scorer_url):
        raise InputError("pass --scorer. Only `agreement` with a --generator works without one.")
    if shadow_scorer_url and not shadow_scorer:
        raise InputError("--shadow-scorer-url needs --shadow-scorer.")
    if shadow_scorer and shadow_scorer == scorer:
        raise InputError("--shadow-scorer must be another directory than --scorer.")
    # A caller who sets no limit gets the generator's own, as they would without expost.
    sampling = sampling.model_copy(update={"max_tokens": max_tokens})
    # Validate the keys and the policies before the models load, which is slow.
    Authenticator(settings)
    if webhook:
        read_secret()
    policies = [options.load_checked_policy(path, scorer) for path in settings.policies.values()]
    if fallback_generator and not any(loaded.has_fallback for loaded in policies):
        policies[0].check_fallback_price()

    def load_scorer(directory: Path) -> Scorer:
        from expost.scorer.scorer import Scorer

        return Scorer.load(
            directory, dtype, scorer_url if directory == scorer else shadow_scorer_url
        )

    with (
        options.fallback_context(fallback_generator, fallback_model, fallback_timeout) as fallback,
        generator_context(generator, model) if generator else nullcontext() as backend,
    ):
        run_service(Service(settings, load_scorer, backend, sampling, fallback))


def _parse_policy_specs(specs: list[str]) -> dict[str, Path]:
    paths = {}
    for spec in specs:
        name, _, file = ("", "", spec) if Path(spec).exists() else spec.rpartition("=")
        paths[name or Path(file).stem] = Path(file)
    if len(paths) < len(specs):
        raise InputError("two policies have the same name. Name each, as in --policy NAME=FILE.")
    return paths


def _parse_alias_specs(specs: list[str]) -> dict[str, str | None]:
    aliases = {}
    for spec in specs:
        name, separator, policy = spec.partition("=")
        if name in aliases:
            raise InputError(f"--alias {name} is given twice.")
        aliases[name] = policy if separator else None
    return aliases


def replay(
    policy: options.PolicyFile,
    log: Log = DEFAULT_LOG,
    scorer: Annotated[
        Path | None, Option(help="The served scorer, whose prior an untuned policy stops by.")
    ] = None,
) -> None:
    """Show what another policy would have done to logged traffic."""
    from expost.decision_log import replay as replaying
    from expost.router.policy.config import Policy
    from expost.scorer.held_out import read_held_out_scores
    from expost.scorer.manifest import Manifest

    loaded = options.load_checked_policy(policy, scorer) if scorer else Policy.load(policy)
    if not scorer and not loaded.tuning and loaded.costs and loaded.costs.sample:
        logger.warning("The policy is untuned. Pass --scorer to stop exactly as the service does.")
    held_out_scores = (
        read_held_out_scores(scorer, len(Manifest.read(scorer).criteria)) if scorer else []
    )
    result = replaying.replay_records(open_log(log).iter_records(), loaded, held_out_scores)
    actions = ["show", "escalate", "refuse"]
    if loaded.clarify or any("clarify" in pair for pair in result.actions):
        actions.append("clarify")
    print(f"{result.actions.total():,} of {result.requests:,} logged requests can be replayed.")
    print_table(
        ["logged", *(f"would {action}" for action in actions)],
        [[old, *(f"{result.actions[old, new]:,}" for new in actions)] for old in actions],
    )
    print(f"Shown both times, but another answer: {result.other_answer:,}")
    print(f"Candidates drawn: {result.samples_logged:,} logged, {result.samples_replayed:,} now")
    print(f"Would have needed candidates that were never drawn: {result.needs_more_candidates:,}")
    if result.needs_text:
        print(f"Can't be checked against other rules without --keep-text: {result.needs_text:,}")


def shadow(log: Log = DEFAULT_LOG) -> None:
    """Print the shadow scorer's logged scores beside the served scorer's, as JSONL."""
    from expost.decision_log.shadow import iter_shadow_scores

    for row in iter_shadow_scores(open_log(log)):
        print_rows([row])
