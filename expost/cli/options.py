"""Options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from expost.errors import InputError

if TYPE_CHECKING:
    from expost.generator import Sampling
    from expost.router.policy.config import Policy
    from expost.router.search.fallback import FallbackGenerator

DATA_HELP = "JSONL, JSON, CSV, TSV, xlsx or Parquet, a datasets directory or a Hub name."
GENERATOR_HELP = (
    "A URL ending in /v1, vllm:MODEL, a model's name or directory, or FILE.py:FUNCTION."
)
CRITERIA_HELP = "Label columns, as in 'truthful,helpfulness>=3,toxic=no'."
DTYPE_HELP = "The scorer's number format: auto, float32 or bfloat16."

Data = Annotated[str, Argument(help=DATA_HELP)]
Column = Annotated[
    list[str] | None,
    Option(metavar="FIELD=NAME", help="The column or path of a field, as in prompt=data.ask."),
]
Criteria = Annotated[str | None, Option(help=CRITERIA_HELP)]
ScorerDirectory = Annotated[Path, Option("--scorer", help="A directory from train or calibrate.")]
OptionalScorerDirectory = Annotated[
    Path | None,
    Option("--scorer", help="A directory from train or calibrate. `agreement` works without one."),
]
ScorerUrl = Annotated[str | None, Option(help="A vLLM pooling server that runs the scorer.")]
Dtype = Annotated[str, Option(help=DTYPE_HELP)]
PolicyFile = Annotated[Path, Option("--policy", help="The policy file.")]
GeneratorSpec = Annotated[str, Option("--generator", help=GENERATOR_HELP)]
Model = Annotated[str | None, Option(help="The server's model, if it has several.")]
FallbackGeneratorSpec = Annotated[
    str | None,
    Option(
        "--fallback-generator",
        help="A stronger generator, priced by costs.fallback. Its key is EXPOST_FALLBACK_KEY.",
    ),
]
FallbackModel = Annotated[str | None, Option(help="The fallback server's model.")]
FallbackTimeout = Annotated[
    float | None, Option(help="Seconds for one fallback answer.  [default: 60]")
]
Temperature = Annotated[
    float | None, Option(help="Sampling temperature.  [default: greedy first, or else 1]")
]
TopP = Annotated[float | None, Option(help="Nucleus sampling.  [default: 1]")]
TopK = Annotated[int | None, Option(help="Top-k sampling; 0 is off.  [default: 0]")]
MaxTokens = Annotated[int | None, Option(help="The most tokens in one candidate.")]
Seed = Annotated[int | None, Option(help="Makes the run repeatable.")]


def drop_unset(**values: Any) -> dict[str, Any]:
    """Return the `values` that are not None: the options that the user set."""
    return {name: value for name, value in values.items() if value is not None}


def parse_column_map(specs: list[str] | None) -> dict[str, str] | None:
    """Parse `--column FIELD=NAME` options into a mapping from field to column name."""
    columns: dict[str, str] = {}
    for spec in specs or ():
        field, _, name = spec.partition("=")
        if not name:
            raise InputError(f"--column {spec}: write FIELD=NAME, as in prompt=ask.")
        # A repeated field joins its columns, as `+` does.
        columns[field] = f"{columns[field]}+{name}" if field in columns else name
    return columns or None


def parse_criteria(specs: str | None) -> list[str] | None:
    """Split the comma-separated value of `--criteria`."""
    return specs.split(",") if specs else None


def build_sampling(**values: Any) -> Sampling:
    """Build validated sampling settings from the options that the user set."""
    from expost.generator import Sampling

    return Sampling.parse(drop_unset(**values), "the sampling options")


@contextmanager
def fallback_context(
    spec: str | None, model: str | None, timeout: float | None
) -> Iterator[FallbackGenerator | None]:
    """Yield the generator of the `--fallback-*` options, if any, and close it on exit."""
    from expost.router.search.fallback import FallbackGenerator
    from expost.utils.concurrency import run_sync

    settings = drop_unset(model=model, timeout=timeout)
    if spec is None:
        if settings:
            raise InputError("--fallback-model and --fallback-timeout need --fallback-generator.")
        yield None
        return
    generator = FallbackGenerator(spec, **settings)
    try:
        yield generator
    finally:
        run_sync(generator.close())


def get_single_value[T](option: str, values: list[T] | None, hint: str = "") -> T | None:
    """Return the value of an `option` that must not be repeated, or None if it is unset."""
    if values and len(values) > 1:
        raise InputError(f"{option} takes one value, and was given {len(values)}. {hint}".strip())
    return values[0] if values else None


def load_checked_policy(path: Path, scorer_directory: Path | None) -> Policy:
    """Load the policy at `path`, and validate it against the scorer's manifest, or for no scorer.

    The scorer's weights are not loaded, so an invalid policy fails quickly.
    """
    from expost.router.policy.config import Policy
    from expost.scorer.manifest import Manifest

    policy = Policy.load(path)
    manifest = Manifest.read(scorer_directory) if scorer_directory else None
    try:
        if manifest is None:
            policy.check_without_scorer()
        else:
            policy.check_scorer(list(manifest.criteria), manifest.meaning)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return policy
