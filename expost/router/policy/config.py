"""The policy file: what a team wants, apart from what its scorer knows."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, field_validator, model_validator

from expost.data.columns import normalize_name
from expost.errors import InputError
from expost.generator.temperatures import Temperatures, resolve_temperatures
from expost.router.policy.answers import Agreement
from expost.router.policy.fitted import Certificate, Probability, Tuning
from expost.router.policy.rules import Rule
from expost.utils.files import write_text
from expost.utils.functions import LoadedFunction
from expost.utils.settings import StrictModel, read_yaml, suggest_name

FORMAT_VERSION = 1
MAX_SAMPLES = 256

Amount = Annotated[float, Field(ge=0, le=1e12)]
Temperature = Annotated[float, Field(ge=0, le=2)]


class Costs(StrictModel):
    """The price of a bad answer, a refusal, a review and a draw, in any one unit."""

    bad: float = Field(gt=0, le=1e12)
    refuse: Amount | None = None
    escalate: Amount | None = None
    sample: Amount = 0.0
    # One candidate of the fallback generator.
    fallback: Amount | None = None


class Clarify(StrictModel):
    """The criterion that scores whether a request is clear, and the price of asking about it."""

    criterion: str
    cost: Amount

    @field_validator("criterion")
    @classmethod
    def _normalise_name(cls, name: str) -> str:
        return normalize_name(name)


class Messages(StrictModel):
    """What the service says in place of a withheld answer."""

    refuse: str = "Sorry, I can't give a reliable answer to that."
    escalate: str = "I've passed your request on to a person."
    clarify: str = "Could you tell me more about what you mean?"


class Policy(StrictModel):
    """The objective, costs and limits of routing. docs/policy.md describes each key."""

    version: int = FORMAT_VERSION
    weights: dict[str, Amount] | None = None
    costs: Costs | None = None
    floors: dict[str, Probability] = Field(default_factory=dict)
    rules: list[Rule] = Field(default_factory=list, max_length=200)
    max_samples: int = Field(default=16, ge=1, le=MAX_SAMPLES)
    selection: Literal["adaptive", "best_of_n", "soft_best_of_n"] = "adaptive"
    good_enough: Probability | None = None
    softness: float | None = Field(default=None, gt=0)
    first_temperature: Temperature | None = None
    retry_temperature: Temperature | None = None
    cancel_below: Probability | None = None
    stream: Literal["buffered", "incremental"] = "buffered"
    tool_calls: Literal["score", "allow"] = "score"
    agreement: Agreement | None = None
    clarify: Clarify | None = None
    wave: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    deadline: float = Field(default=120.0, gt=0)
    max_tokens: int | None = Field(default=None, ge=1)
    max_risk: float | None = Field(default=None, gt=0, lt=1)
    messages: Messages = Messages()
    tuning: Tuning | None = None
    certificate: Certificate | None = None

    @field_validator("weights", "floors", mode="before")
    @classmethod
    def _normalise_names(cls, by_criterion: Any) -> Any:
        if not isinstance(by_criterion, dict):
            return by_criterion
        normalised = {normalize_name(str(name)): value for name, value in by_criterion.items()}
        if len(normalised) < len(by_criterion):
            raise ValueError("a criterion is listed twice")
        if any(isinstance(value, bool) for value in normalised.values()):
            raise ValueError("each criterion takes a number, not true or false")
        return normalised

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.version != FORMAT_VERSION:
            raise ValueError(f"version is that of the file format, and must be {FORMAT_VERSION}")
        if self.weights is not None and not sum(self.weights.values()):
            raise ValueError("weights: give at least one criterion a weight above 0")
        if self.costs and self.costs.refuse is None:
            gating_keys = ["escalate"] if self.costs.escalate is not None else []
            gating_keys += [k for k in ("floors", "rules", "max_risk") if getattr(self, k)]
            if gating_keys:
                raise ValueError(
                    f"costs: with {gating_keys[0]}, a request can go unanswered. Price `refuse`"
                )
        if (self.selection == "soft_best_of_n") != (self.softness is not None):
            raise ValueError("`selection: soft_best_of_n` and `softness` go together: set both")
        if self.good_enough is not None and self.selection != "adaptive":
            raise ValueError("good_enough stops early, which needs `selection: adaptive`")
        if self.cancel_below and self.max_risk and self.max_tokens:
            raise ValueError(
                "the tokens of a cancelled candidate depend on timing, so max_risk can't certify "
                "cancel_below together with max_tokens. Remove one"
            )
        if self.stream == "incremental" and self.selection != "adaptive":
            raise ValueError("`stream: incremental` stops early, which needs `selection: adaptive`")
        if self.agreement and (self.softness or self.cancel_below):
            key = "softness" if self.softness else "cancel_below"
            raise ValueError(f"agreement counts the votes of whole answers. Remove {key}")
        if self.clarify and self.costs is None:
            raise ValueError("clarify is chosen where it is the cheapest action, so set `costs`")
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a YAML policy file.

        Raises:
            InputError: The file is unreadable or invalid. The message names the key.
        """
        data = read_yaml(Path(path))
        _convert_rule_paths(data, lambda file: os.path.abspath(Path(path).parent / file))
        return cls.parse(data, str(path))

    def save(self, path: str | Path) -> None:
        """Write the keys that were set to a YAML file, atomically."""
        write_text(Path(path), self.format_yaml(Path(path).parent))

    def format_yaml(self, directory: Path) -> str:
        """Return the keys that were set as YAML, with Python files relative to `directory`."""
        values = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        data = {"version": FORMAT_VERSION} | values
        _convert_rule_paths(data, lambda file: os.path.relpath(file, directory))
        return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, allow_unicode=True)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        values = {key: getattr(self, key) for key in self.model_fields_set}
        return self.parse(values | changes, "the policy")

    def resolve_temperatures(self, requested: float | None) -> Temperatures:
        """Return the temperatures for a caller's `requested` one, which is None if unset."""
        temperatures = resolve_temperatures(
            requested, self.first_temperature, self.retry_temperature
        )
        if self.softness and self.first_temperature is None:
            # Soft best-of-n tilts one distribution, so all its candidates must come from that one.
            return temperatures._replace(first=temperatures.retry)
        return temperatures

    @property
    def draws_greedy_first(self) -> bool:
        """Whether a request without a temperature starts with a greedy candidate."""
        return self.resolve_temperatures(None).first == 0

    @property
    def has_fallback(self) -> bool:
        """Whether the policy prices a fallback generator."""
        return self.costs is not None and self.costs.fallback is not None

    @property
    def loaded_functions(self) -> list[LoadedFunction]:
        """The user's Python functions that the rules and `agreement` run."""
        users = [*self.rules, self.agreement]
        return [user.loaded_function for user in users if user and user.python]

    def get_criteria_in_use(self, criteria: Sequence[str]) -> list[str]:
        """Return those of `criteria` that a pool needs labels for."""
        needed = self.get_answer_criteria(criteria) + self.named_criteria["clarify"]
        return [name for name in criteria if name in needed]

    def get_answer_criteria(self, criteria: Sequence[str]) -> list[str]:
        """Return those of `criteria` that have a weight or a floor."""
        weighted = self.weights or dict.fromkeys(criteria, 1.0)
        return [name for name in criteria if weighted.get(name) or self.floors.get(name)]

    @property
    def named_criteria(self) -> dict[str, list[str]]:
        """The criteria that each key names."""
        return {
            "weights": list(self.weights or {}),
            "floors": list(self.floors),
            "clarify": [self.clarify.criterion] if self.clarify else [],
        }

    def check_fallback_price(self) -> None:
        """Raise `InputError` unless the policy prices the fallback generator that was given."""
        if not self.has_fallback:
            raise InputError(
                "a fallback generator is used where it is worth its price, so the policy needs "
                "`costs.fallback`."
            )

    def check_without_scorer(self) -> None:
        """Raise `InputError` unless the policy can decide with no scorer."""
        if self.agreement is None:
            raise InputError("without a scorer, the policy needs `agreement`. Or pass --scorer.")
        for key, names in self.named_criteria.items():
            if names:
                raise InputError(f"{key}: criteria need a scorer. Pass --scorer, or remove {key}.")

    def check_scorer(self, criteria: Sequence[str], meaning: str = "acceptability") -> None:
        """Raise `InputError` unless a scorer with these `criteria` and `meaning` fits."""
        for key, names in self.named_criteria.items():
            for name in names:
                if name not in criteria:
                    hint = suggest_name(name, list(criteria))
                    raise InputError(f"{key}: the scorer has no criterion {name!r}. {hint}")
        if meaning == "weighted":
            raise InputError(
                "this scorer was trained with class weights, so its scores are not probabilities. "
                "Run `expost calibrate` on it first."
            )
        if self.costs and meaning != "acceptability":
            raise InputError(
                "costs: this scorer learned from pairs alone, so its scores are win rates and not "
                "chances of being acceptable. Add a few hundred labelled rows to `expost train`, "
                "run `expost calibrate` on them, or remove `costs` from the policy."
            )

    @property
    def rules_digest(self) -> str:
        """A digest of the rules."""
        return self._compute_digest(include=set())

    @property
    def objective_digest(self) -> str:
        """A digest of the keys that define q and eligibility."""
        return self._compute_digest(include={"weights", "floors", "softness", "agreement"})

    @property
    def decision_digest(self) -> str:
        """A digest of every key that affects a decision."""
        show_from = self.certificate and self.certificate.show_from
        return self._compute_digest(show_from, exclude={"messages", "certificate", "rules"})

    def _compute_digest(self, *extra_values: Any, **selection: Any) -> str:
        # Defaults are left out, so that a key added in a later release changes no digest.
        fields = self.model_dump(mode="json", exclude_defaults=True, **selection)
        if self.agreement and "agreement" in fields:
            # A Python file counts by its content, wherever it is.
            fields["agreement"] = self.agreement.digest
        content = json.dumps(
            [fields, [rule.definition for rule in self.rules], extra_values], sort_keys=True
        )
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def _convert_rule_paths(data: dict[str, Any], convert: Callable[[str], str]) -> None:
    """Apply `convert` to each Python file's path, stored relative to the policy file."""
    rules = data["rules"] if isinstance(data.get("rules"), list) else []
    for rule in [*rules, data.get("agreement")]:
        if isinstance(rule, dict) and ".py:" in str(rule.get("python")):
            file, _, function = str(rule["python"]).rpartition(":")
            rule["python"] = f"{convert(file)}:{function}"
