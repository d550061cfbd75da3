"""The model names that the service answers to, and the policies that they select."""

import time

from starlette.exceptions import HTTPException

from expost.errors import NotFoundError
from expost.serving.auth import POLICY_HEADER, Caller
from expost.serving.schemas.status import ModelCard


class ModelCatalog:
    """The generator's model name and the operator's aliases.

    Args:
        generator_model: The generator's own name, or None if there is no generator.
        aliases: The policy that each alias is tied to, or None for the caller's choice.
    """

    def __init__(self, generator_model: str | None, aliases: dict[str, str | None]):
        self._policies = aliases if generator_model is None else {generator_model: None} | aliases
        self._created = int(time.time())

    def list_cards(self, caller: Caller) -> list[ModelCard]:
        """Return the models that `caller` may use."""
        return [
            {"id": name, "object": "model", "created": self._created, "owned_by": "expost"}
            for name, policy in self._policies.items()
            if policy is None or policy in caller.policies
        ]

    def get_card(self, name: str, caller: Caller) -> ModelCard:
        """Return the model `name`. Raises `NotFoundError` unless `caller` may use it."""
        cards = {card["id"]: card for card in self.list_cards(caller)}
        if name not in cards:
            available = ", ".join(map(repr, cards)) or "none"
            raise NotFoundError(f"There is no model {name!r:.80}. This key may use: {available}.")
        return cards[name]

    def check_name(self, name: str, caller: Caller) -> None:
        """Raise `NotFoundError` if the service has no model `name`."""
        if name not in self._policies:
            self.get_card(name, caller)

    def select_policy(self, name: str | None, caller: Caller, requested: str | None) -> str:
        """Return the name of the policy for a request.

        Args:
            name: The request's `model`.
            caller: Who sent it.
            requested: The value of its policy header.

        Raises:
            HTTPException: `caller` may not use the policy, or `name` and `requested` disagree.
        """
        tied_policy = self._policies.get(name or "")
        policy = caller.select_policy(tied_policy or requested)
        if requested and requested != policy:
            raise HTTPException(
                400, f"The model {name!r} uses the policy {policy!r}. Remove {POLICY_HEADER}."
            )
        return policy
