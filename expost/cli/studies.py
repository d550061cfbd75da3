"""The `rlhf` and `study` commands."""

import os
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from expost.cli import options
from expost.cli.output import print_table
from expost.errors import InputError


def rlhf(
    prompts: options.Data,
    generator: Annotated[str, Option(help="The model to train: its name or directory.")],
    scorer: options.ScorerDirectory,
    out: Annotated[Path, Option(help="The generator to write; for several λ, their directory.")],
    policy: Annotated[Path | None, Option(help="The reward is q under its weights.")] = None,
    lambdas: Annotated[
        list[float] | None, Option("--lambda", help="The price of KL. Repeat it for a sweep.")
    ] = None,
    match_best_of: Annotated[
        list[int] | None,
        Option(help="Choose λ to reach the KL of best of this many. Repeat it for a sweep."),
    ] = None,
    steps: Annotated[int | None, Option(help="Training steps.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file of RLHF settings.")] = None,
    temperature: options.Temperature = None,
    max_tokens: options.MaxTokens = None,
    seed: options.Seed = None,
    column: options.Column = None,
) -> None:
    """Train a generator on the scorer's reward, with TRL. Run it again to resume after a kill."""
    from expost.data.reading import read_prompts
    from expost.rlhf.config import RlhfConfig
    from expost.rlhf.job import RlhfJob
    from expost.rlhf.schedule import compute_mean, get_final_steps

    base_config = RlhfConfig.load(config) if config else RlhfConfig()
    # Either option replaces both keys of the file.
    replaced_keys = {"lambdas", "match_best_of"} if lambdas or match_best_of else None
    overrides = options.drop_unset(
        lambdas=lambdas or None, match_best_of=match_best_of or None, steps=steps, seed=seed
    )
    settings = base_config.model_dump(exclude=replaced_keys) | overrides
    rlhf_config = RlhfConfig.parse(settings, "the options")
    penalties = rlhf_config.kl_penalties
    # vLLM's engine can't be restarted within a process.
    needs_subprocesses = rlhf_config.vllm and len(penalties) > 1
    if needs_subprocesses and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            f"with vllm: true and several processes, a launch trains one λ; got {len(penalties)}."
        )
    if Path(generator).resolve() == out.resolve():
        raise InputError("--out would replace the generator. Choose another directory.")
    job_fields = {
        "generator": generator,
        "scorer": str(scorer),
        "prompts": read_prompts(prompts, options.parse_column_map(column)),
        "weights": options.load_checked_policy(policy, scorer).weights if policy else None,
        "sampling": options.build_sampling(temperature=temperature, max_tokens=max_tokens),
        "config": rlhf_config,
    }
    checkpoint_directory = out.resolve().with_name(out.resolve().name + ".checkpoint")
    table = []
    for price, best_of in penalties:
        name = f"best-of-{best_of}" if best_of else f"lambda-{price:g}"
        output_directory = out / name if len(penalties) > 1 else out
        job = RlhfJob.parse(job_fields | {"kl_price": price, "best_of": best_of}, "rlhf")
        if needs_subprocesses:
            record = job.launch(output_directory, checkpoint_directory, None)
        else:
            record = job.run(output_directory, checkpoint_directory)
        final_steps = get_final_steps(record["history"])
        initial_reward = compute_mean(record["history"][: len(final_steps)], "reward")
        means = initial_reward, compute_mean(final_steps, "reward"), compute_mean(final_steps, "kl")
        cells = [f"{value:.3f}" for value in means]
        table.append([f"{record['lambda']:.4g}", *cells, str(output_directory)])
    if os.environ.get("RANK", "0") == "0":
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
        print_table(["λ", "reward at first", "at the end", "sequence KL", "generator"], table)


def rlhf_job(job: Path, out: Path) -> None:
    """One training run, in processes of its own."""
    from expost.rlhf.job import RlhfJob

    RlhfJob.model_validate_json(job.read_bytes()).run(out, job.parent)


def study(
    config: Annotated[Path, Argument(help="A YAML file; see docs/studies.md.")],
    out: Annotated[Path, Option(help="Where the report, the results and finished stages go.")],
) -> None:
    """Retrain, or change the policy? Run a study, and write its report. It resumes after a kill."""
    from expost.eval.studies import run_study

    report = run_study(config, out)
    print(report.verdict, *(f"- {reason}" for reason in report.reasons), sep="\n")
    print(f"Saved {out / 'report.html'} and {out / 'results.json'}.")
