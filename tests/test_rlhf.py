"""Real TRL training, on tiny models."""

import itertools
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import trl
import yaml
from datasets import Dataset
from huggingface_hub.utils import _telemetry
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from expost import ExpostError, Policy, Sampling, Scorer, make_reward_function
from expost.data.records import Row
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.generator.likelihood import LikelihoodModel
from expost.rlhf import training, trl_adapter, trl_setup
from expost.rlhf.config import KlPenalty, RlhfConfig
from expost.rlhf.job import RlhfJob
from expost.rlhf.measurement import Sampler
from expost.rlhf.method import Objective
from expost.stats import tilt
from support import tiny
from support.servers import find_free_port

WORDS = ["<end>", "a", "b", "c"]
# Every answer of at most two tokens.
ANSWERS = [(0,), *itertools.product([1, 2, 3], range(4))]
TEXTS = [" ".join(WORDS[token] for token in answer if token) for answer in ANSWERS]


def compute_text_reward(text):
    return 0.5 * text.count("a") + 0.3 * text.endswith("b")


def compute_rewards(prompts, completions):
    return [compute_text_reward(completion) for completion in completions]


@pytest.fixture(scope="module")
def enumerable_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("enumerable")
    tiny.save_causal_model(directory, vocab_size=4, initializer_range=0.08, pad_token_id=None)
    for stale in directory.glob("chat_template*"):
        stale.unlink()
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        directory
    )
    return directory


@torch.no_grad()
def compute_answer_distribution(directory, temperature=1.0):
    model, probabilities = AutoModelForCausalLM.from_pretrained(directory), []
    for answer in ANSWERS:
        steps = (model(torch.tensor([[3, *answer]])).logits[0] / temperature).softmax(1)
        probabilities.append(steps[range(len(answer)), answer].prod().item())
    assert sum(probabilities) == pytest.approx(1, abs=1e-5)
    return np.array(probabilities)


def train(model, output_directory, temperature=1.0, reward=compute_rewards, pairs=(), **overrides):
    defaults = {"steps": 6, "prompts_per_step": 4, "learning_rate": 1e-3, "dtype": "float32"}
    config = RlhfConfig(**defaults | overrides)
    penalty = config.kl_penalties[0] if config.match_best_of else KlPenalty(0.3)
    sampling = Sampling(temperature=temperature, max_tokens=2)
    objective = Objective(["c"], reward, penalty, sampling, pairs)
    work_directory = output_directory.with_suffix(".work")
    result = training.train(str(model), objective, config, work_directory, "job")
    result.save(output_directory)
    return result.history


def make_answer_rows():
    return [
        Row("c", text, finish_reason="length" if answer[-1] else "stop")
        for text, answer in zip(TEXTS, ANSWERS, strict=True)
    ]


def make_ranked_pairs():
    """Return every pair of answers whose rewards differ, the better one first."""
    pairs = itertools.permutations(make_answer_rows(), 2)
    return [
        (chosen, rejected)
        for chosen, rejected in pairs
        if compute_text_reward(chosen.completion) > compute_text_reward(rejected.completion)
    ]


class MismatchedVllm:
    """Replaces TRL's vLLM engine. It samples the trained model, at too high a temperature."""

    def __init__(self, model, temperature, max_model_length, enable_sleep_mode, **_):
        assert (max_model_length, enable_sleep_mode) == (3, True)
        self.model, self.temperature = model, 1.5 * temperature
        self.sync_weights = self.sleep = lambda: None

    @torch.no_grad()
    def generate(self, prompts, **_):
        ids = torch.tensor(prompts)
        for _ in range(2):
            logits = self.model(input_ids=ids).logits[:, -1] / self.temperature
            ids = torch.cat([ids, logits.softmax(1).multinomial(1)], dim=1)
        completions = [row[1:] if row[1] else [0] for row in ids.tolist()]
        return prompts, completions, None, None, None


@pytest.mark.parametrize(
    ("temperature", "overrides"),
    [
        (1.0, {"lora_rank": 0}),
        (0.7, {"learning_rate": 3e-3, "reward_clip": (0, 0.5)}),
        # Gradient checkpointing selects TRL's own likelihoods.
        (0.7, {"lora_rank": 0, "gradient_checkpointing": True}),
        # Every advantage is 0 at the optimum, so it is the same without importance weights.
        (1.0, {"lora_rank": 0, "vllm": True, "steps": 60}),
    ],
    ids=["full", "clipped LoRA", "plain TRL", "mismatched sampler"],
)
def test_training_converges_to_the_tilted_distribution(
    tmp_path, enumerable_model, monkeypatch, temperature, overrides
):
    monkeypatch.setattr("trl.trainer.rloo_trainer.VLLMGeneration", MismatchedVllm)
    output_directory = tmp_path / "out"
    settings = {"steps": 80, "samples_per_prompt": 16} | overrides
    history = train(enumerable_model, output_directory, temperature, **settings)
    base = compute_answer_distribution(enumerable_model, temperature)
    tuned = compute_answer_distribution(output_directory, temperature)
    rewards = np.clip(list(map(compute_text_reward, TEXTS)), *overrides.get("reward_clip", (0, 9)))
    target = tilt.compute_tilt(base, rewards, 0.3)
    assert np.abs(tuned - target).sum() / 2 < 0.05 < 0.2 < np.abs(base - target).sum() / 2
    true_kl = tilt.compute_kl(tuned, base)
    if "vllm" in overrides:
        return
    assert np.mean([step["kl"] for step in history[-20:]]) == pytest.approx(true_kl, abs=0.1)

    tuned_likelihood, base_likelihood = (
        LikelihoodModel(str(path), temperature) for path in (output_directory, enumerable_model)
    )
    for estimate in tuned_likelihood.compute_kl(base_likelihood, make_answer_rows()):
        assert tuned @ estimate == pytest.approx(true_kl, abs=0.02)


@pytest.mark.parametrize("is_dpo", [False, True], ids=["RLOO", "DPO"])
def test_training_reaches_the_target_kl_and_stops_at_a_plateau(tmp_path, enumerable_model, is_dpo):
    settings = {"match_best_of": [4], "steps": 100, "plateau_steps": 8, "lora_rank": 0}
    settings |= {"prompts_per_step": 8, "pairs": make_ranked_pairs()} if is_dpo else {}
    history = train(enumerable_model, tmp_path / "out", 0.8, samples_per_prompt=16, **settings)
    base = compute_answer_distribution(enumerable_model, 0.8)
    tuned = compute_answer_distribution(tmp_path / "out", 0.8)
    rewards = np.array([compute_text_reward(text) for text in TEXTS])
    true_kl = tilt.compute_kl(tuned, base)
    assert true_kl == pytest.approx(np.log(4) - 3 / 4, rel=0.15)
    optimum = tilt.maximize_within_kl(base, rewards, true_kl)
    assert (tuned - base) @ rewards > 0.8 * (optimum - base) @ rewards
    assert len(history) < 100


@pytest.mark.parametrize("microbatch_count", [1, 2])
def test_sharing_a_prompt_changes_no_likelihood_or_gradient(
    causal_backbone, tmp_path, monkeypatch, microbatch_count
):
    shared_prompt_method = trl_adapter.SharedPromptRlooTrainer._get_per_token_logps_and_entropies
    checked = []

    def compare_implementations(trainer, model, *arguments, **kwargs):
        if torch.is_grad_enabled():
            results = []
            for method in (
                shared_prompt_method,
                trl.RLOOTrainer._get_per_token_logps_and_entropies,
            ):
                log_probs, entropies, _ = method(trainer, model, *arguments, **kwargs)
                (gradient,) = torch.autograd.grad(log_probs.sum(), next(model.parameters()))
                results.append((log_probs, entropies, gradient))
            torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
            checked.append(True)
        return shared_prompt_method(trainer, model, *arguments, **kwargs)

    monkeypatch.setattr(
        trl_adapter.SharedPromptRlooTrainer,
        "_get_per_token_logps_and_entropies",
        compare_implementations,
    )
    train_one_step(
        causal_backbone,
        ["question", "well so question 12"],
        tmp_path,
        lora_rank=0,
        gradient_accumulation=microbatch_count,
    )
    assert len(checked) == microbatch_count


def test_measured_kl_is_the_same_with_shared_prompts(causal_backbone):
    model = trl_setup.load_for_training(str(causal_backbone), RlhfConfig(dtype="float32"))
    for parameter in trl_setup.get_trainable_parameters(model.network).values():
        torch.nn.init.normal_(parameter, std=0.1)
    objective = Objective([], compute_rewards, KlPenalty(0.1), Sampling(temperature=0.7))
    trainer = Mock(ref_model=None, accelerator=Mock(device="cpu"))
    prompts = [[*range(10, 50), *suffix] for suffix in ([3], [4, 5], [3], [6])]
    completions = [[7], [8] * 200, [9, 8, 7] * 9, [5, 0]]
    with torch.no_grad():
        separate, shared = (
            Sampler(model, trainer, objective, is_shared)._compute_kl(prompts, completions)
            for is_shared in (False, True)
        )
    assert min(separate) > 1e-3 and shared == pytest.approx(separate, rel=1e-3)


def train_one_step(model, prompts, work_directory, **overrides):
    objective = Objective(prompts, compute_rewards, KlPenalty(0.1), Sampling(max_tokens=25))
    config = RlhfConfig(steps=1, dtype="float32", **overrides)
    return training.train(str(model), objective, config, work_directory, "")


def test_trl_tokenizes_prompts_as_the_generator_does(causal_backbone, tmp_path, monkeypatch):
    parts = [{"type": "text", "text": "question"}, {"type": "text", "text": "well"}]
    prompts = ["so", [{"role": "system", "content": "so"}, {"role": "user", "content": parts}]]
    compute_logits = Mock(wraps=trl_adapter.compute_completion_logits)
    monkeypatch.setattr(trl_adapter, "compute_completion_logits", compute_logits)
    train_one_step(causal_backbone, prompts, tmp_path, prompts_per_step=2)
    model = CausalModel(str(causal_backbone), torch.float32)
    expected = {tuple(model.encode_prompt(prompt, Sampling())[0]) for prompt in prompts}
    assert set(map(tuple, compute_logits.call_args.args[1])) == expected


def test_a_model_with_a_recurrent_cache_trains_without_telemetry(tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(_telemetry, "_start_telemetry_thread", Mock())
    monkeypatch.setattr(_telemetry, "_TELEMETRY_QUEUE", queue := Mock())
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "head_dim": 32}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    layer_types = ["linear_attention", "full_attention"]
    model = tiny.save_causal_model(
        tmp_path / "model", "qwen3_5_text", layer_types=layer_types, **sizes
    )
    result = train_one_step(model, ["question"], tmp_path, prompts_per_step=4)
    result.save(tmp_path / "out")
    tuned, base = (LikelihoodModel(str(path)) for path in (tmp_path / "out", model))
    assert tuned.compute_kl(base, [Row("question", tiny.GOOD)])[1] > 0
    queue.put.assert_not_called()


@pytest.mark.parametrize(
    "overrides",
    [{"lora_rank": 0, "match_best_of": [4]}, {}, {"pairs": make_ranked_pairs()}],
    ids=["full, with a KL target", "LoRA", "DPO"],
)
def test_an_interrupted_run_resumes_to_the_same_result(
    tmp_path, enumerable_model, monkeypatch, overrides
):
    monkeypatch.setattr("expost.rlhf.measurement.RESCALING_SAMPLE_COUNT", 4)
    calls = itertools.count()

    def interrupt_sixth_call(prompts, completions):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return compute_rewards(prompts, completions)

    settings = {"lora_rank": 4, "checkpoint_steps": 2, "steps": 7} | overrides
    uninterrupted = train(enumerable_model, tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(enumerable_model, tmp_path / "parts", reward=interrupt_sixth_call, **settings)
    resumed = train(enumerable_model, tmp_path / "parts", reward=interrupt_sixth_call, **settings)
    assert next(calls) == 6 + 3 or "match_best_of" in overrides  # Rescaling also scores.
    assert [step["reward"] for step in resumed] == [step["reward"] for step in uninterrupted]
    np.testing.assert_allclose(
        *(compute_answer_distribution(tmp_path / name) for name in ("parts", "whole")), atol=1e-6
    )


@pytest.mark.parametrize(
    ("trainer_name", "prompt"),
    [("RLOO", "question 1"), ("GRPO", [{"role": "user", "content": "question 1"}])],
    ids=["standard", "conversational"],
)
def test_reward_function_works_in_trl_trainers(
    tmp_path, causal_backbone, causal_scorer_directory, monkeypatch, trainer_name, prompt
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    (tmp_path / "policy.yaml").write_text("weights: {polite: 1}")
    texts = []

    def record_completions(completions, **_):
        texts.extend(text if isinstance(text, str) else text[0]["content"] for text in completions)
        return [0.0] * len(completions)

    settings = {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1}
    settings |= {"max_steps": 1, "max_completion_length": 6, "num_generations": 4}
    reward = make_reward_function(causal_scorer_directory, tmp_path / "policy.yaml")
    trainer = getattr(trl, f"{trainer_name}Trainer")(
        str(causal_backbone),
        [reward, record_completions],
        getattr(trl, f"{trainer_name}Config")(str(tmp_path), **settings),
        Dataset.from_dict({"prompt": [prompt] * 2, "topic": ["other column"] * 2}),
    )
    trainer.train()
    scores = Scorer.load(causal_scorer_directory).score("question 1", texts)
    expected = np.mean([score["polite"] for score in scores])
    logged = trainer.state.log_history[0]["rewards/expost_reward/mean"]
    assert logged == pytest.approx(expected, abs=1e-3)


def test_reward_function_returns_the_quality(causal_scorer_directory):
    scorer = Scorer.load(causal_scorer_directory)
    prompts, completions = ["question 0 1"] * 2, [tiny.GOOD, tiny.RUDE]
    scores = scorer.score_many(list(zip(prompts, completions, strict=True)))
    reward = make_reward_function(scorer)
    assert reward(prompts, completions) == pytest.approx(scores.prod(1))
    weighted = make_reward_function(scorer, Policy(weights={"true": 1, "polite": 3}))
    assert weighted(prompts, completions) == pytest.approx(scores @ [0.25, 0.75])
    with pytest.raises(ExpostError, match="2 prompts and 1 completions"):
        reward(prompts, completions[:1])
    with pytest.raises(ExpostError, match="no criterion 'honest'"):
        make_reward_function(scorer, Policy(weights={"honest": 1}))


@pytest.fixture
def arguments(tmp_path, causal_backbone, causal_scorer_directory):
    (tmp_path / "prompts.txt").write_text("question 1\nquestion 2\nquestion 3")
    model_options = ["--generator", causal_backbone, "--scorer", causal_scorer_directory]
    return [
        "rlhf",
        tmp_path / "prompts.txt",
        *model_options,
        "--out",
        tmp_path / "out",
        "--max-tokens",
        6,
    ]


def test_lambda_sweep_after_fine_tuning_saves_loadable_generators(
    tmp_path, cli, arguments, labelled_file, causal_scorer_directory
):
    config = {"fine_tune_on": [str(labelled_file)], "learning_rate": 1e-3, "lora_rank": 0}
    (tmp_path / "rlhf.yaml").write_text(yaml.safe_dump(config | {"dtype": "float32"}))
    arguments += ["--config", tmp_path / "rlhf.yaml", "--steps", 20, "--lambda", 0.02]
    cli_result = cli(*arguments, "--lambda", 5)
    assert cli_result.code == 0 and len(cli_result.out.splitlines()) == 3, cli_result.err
    scorer, rewards, fluency_rates = Scorer.load(causal_scorer_directory), [], []
    for name in ("lambda-0.02", "lambda-5"):
        generator = tmp_path / "out" / name
        rows = cli(
            "sample", arguments[1], "--generator", generator, "-n", 50, "--max-tokens", 6
        ).rows
        rewards.append(
            scorer.score_many([(row["prompt"], row["completion"]) for row in rows]).prod(1)
        )
        fluency_rates.append(
            np.mean([set(row["completion"].split()) <= set(tiny.WORDS) for row in rows])
        )
        assert not list(generator.glob("*.bin")) + list(generator.glob("*.pt"))
    # A low λ may gain reward with invalid text; a high λ stays near the fine-tuned model.
    assert rewards[0].mean() > rewards[1].mean() + 0.2
    assert fluency_rates[1] > 0.05
    second_result = cli(*arguments, "--lambda", 5)
    assert second_result.out == cli_result.out and "Fine-tuning" not in second_result.err


# One launch runs every command, because starting two processes takes longer than training.
RUN_COMMANDS_SCRIPT = """
import json, sys
from torch.distributed.tensor import DTensor
from expost.cli import main
from expost.rlhf import measurement, schedule, trl_setup

measurement.RESCALING_SAMPLE_COUNT, schedule.MAX_RESCALING_ROUNDS = 2, 2
load_for_training = trl_setup.load_for_training

def load_and_check_sharding(name, config):
    model = load_for_training(name, config)
    assert isinstance(model.network.get_input_embeddings().weight, DTensor) == config.shard
    return model

trl_setup.load_for_training = load_and_check_sharding
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments)
    except SystemExit as error:
        assert not error.code
"""


def test_two_processes_train_the_same_generator_with_and_without_sharding(
    tmp_path, arguments, causal_backbone, causal_scorer_directory
):
    pairs = [(Row("question", tiny.GOOD), Row("question", tiny.RUDE))]
    commands, names = [], []
    for method, lora_rank in [("rloo", 4), ("rloo", 0), ("dpo", 4)]:
        names.append(f"{method}-{lora_rank}")
        for shard in (False, True):
            config = {"lora_rank": lora_rank, "shard": shard, "steps": 2, "checkpoint_steps": 1}
            config |= {"learning_rate": 1e-3, "dtype": "float32", "prompts_per_step": 2}
            out = tmp_path / f"{names[-1]}-{shard}"
            config_path = out.with_suffix(".json")
            if method == "rloo":
                config_path.write_text(yaml.safe_dump(config))
                command = [*arguments, "--config", config_path, "--out", out]
            else:
                job = RlhfJob(
                    generator=str(causal_backbone),
                    scorer=str(causal_scorer_directory),
                    prompts=["question"],
                    pairs=pairs,
                    sampling=Sampling(max_tokens=6),
                    config=config,
                    best_of=2,
                )
                config_path.write_text(job.model_dump_json())
                command = ["rlhf-job", config_path, out]
            commands.append([str(argument) for argument in command])
    (script := tmp_path / "run_commands.py").write_text(RUN_COMMANDS_SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    cli_result = subprocess.run(
        [*launcher, script, json.dumps(commands)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert cli_result.returncode == 0, cli_result.stderr[-6000:]
    assert cli_result.stdout.count("sequence KL") == 4
    initial_weights = load_file(causal_backbone / "model.safetensors")
    for name in names:
        record = json.loads((tmp_path / f"{name}-True" / "expost_rlhf.json").read_text())
        assert len(record["history"]) == 2
        step_seconds = sum(step["seconds"] for step in record["history"])
        if record["best_of"]:
            assert record["device_seconds"] > 2 * step_seconds  # It includes the rescaling.
        else:
            assert record["device_seconds"] == pytest.approx(2 * step_seconds)
        replicated, sharded = (
            load_file(tmp_path / f"{name}-{shard}" / "model.safetensors") for shard in (False, True)
        )
        update_size = compute_distance(replicated, initial_weights)
        assert compute_distance(sharded, replicated) < 0.01 * update_size, name


def compute_distance(weights, other_weights):
    return sum((weights[name] - other_weights[name]).abs().sum().item() for name in weights)


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["--generator", "http://127.0.0.1:1/v1"], "trains weights"),
        (["--temperature", 0], "temperature above 0"),
        (["--lambda", 0], "lambdas"),
        (["--lambda", 1, "--match-best-of", 4], "can't be combined with lambdas"),
        (["--max-tokens", 500], "Lower max_tokens"),
    ],
)
def test_unsupported_options_are_rejected(cli, arguments, extra_arguments, message):
    cli_result = cli(*arguments, *extra_arguments)
    assert cli_result.code == 2 and message in cli_result.err
