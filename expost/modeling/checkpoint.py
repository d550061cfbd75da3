"""Training state in one safetensors file, from which any number of processes can resume."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from expost.errors import InputError

Tensors = dict[str, torch.Tensor]


@dataclass
class TrainerState:
    """The step count, the best validation result so far, and the logged metrics."""

    step: int = 0
    best_loss: float = math.inf
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


def gather_full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a full copy of `tensor` on the CPU.

    Every rank must call this function, because it gathers a sharded tensor.
    """
    gathered = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return gathered.detach().to("cpu", copy=True)


def distribute_like(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Move `tensor` to the device of `parameter`, and shard it the same way."""
    tensor = tensor.to(parameter.device)
    if isinstance(parameter, DTensor) and tensor.ndim:
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
    return tensor


@dataclass
class Checkpoint:
    """Saves and restores trainable parameters and their optimizer state.

    Attributes:
        path: The safetensors file.
        job: A digest of the data and settings. Only a job with the same digest can resume.
        parameters: The trainable parameters by name.
        optimizer: The optimizer of `parameters`.
    """

    path: Path
    job: str
    parameters: Tensors
    optimizer: torch.optim.Optimizer

    def save(self, trainer_state: TrainerState, best_weights: Tensors, is_writer: bool) -> None:
        """Save atomically. Every rank must call this; only the one with `is_writer` writes."""
        tensors = {f"best/{name}": tensor for name, tensor in best_weights.items()}
        for name, parameter in self.parameters.items():
            state = {"weight": parameter, **self.optimizer.state[parameter]}
            tensors |= {
                f"{key}/{name}": gather_full_tensor(tensor) for key, tensor in state.items()
            }
        if is_writer:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = self.path.with_suffix(".partial")
            metadata = {"job": self.job, "progress": json.dumps(asdict(trainer_state))}
            save_file(tensors, temporary_path, metadata)
            temporary_path.replace(self.path)

    @torch.no_grad()
    def restore(self) -> tuple[TrainerState, Tensors]:
        """Load the parameters and optimizer state in place, if the file exists.

        Returns:
            The trainer state and the best weights, which are empty for a new job.

        Raises:
            InputError: If the file is corrupt or belongs to another job.
        """
        if not self.path.exists():
            return TrainerState(), {}
        best_weights = {}
        try:
            with safe_open(self.path, "pt") as file:
                if file.metadata()["job"] != self.job:
                    raise InputError(
                        f"{self.path} is from an unfinished job with other data or settings. "
                        "Delete it to start again, or choose another --out."
                    )
                for tensor_key in file.keys():  # noqa: SIM118  Not a dict.
                    key, name = tensor_key.split("/", 1)
                    tensor, parameter = file.get_tensor(tensor_key), self.parameters[name]
                    if key == "best":
                        best_weights[name] = tensor
                    elif key == "weight":
                        parameter.copy_(distribute_like(tensor, parameter))
                    else:
                        self.optimizer.state[parameter][key] = distribute_like(tensor, parameter)
                return TrainerState(**json.loads(file.metadata()["progress"])), best_weights
        except SafetensorError:
            raise InputError(f"{self.path} is damaged. Delete it to start again.") from None
