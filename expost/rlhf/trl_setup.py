"""Setup shared by RLHF, DPO and fine-tuning: TRL arguments, LoRA, and model loading and saving."""

from pathlib import Path
from typing import Any

import datasets
import huggingface_hub.constants
import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback
from transformers.distributed import DistributedConfig

from expost.errors import InputError
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.modeling.checkpoint import Tensors, gather_full_tensor
from expost.modeling.devices import choose_dtype, select_device
from expost.rlhf.config import RlhfConfig

MODEL_FILE_PATTERNS = ("model*.safetensors*", "tokenizer*", "chat_template.*")


def is_cpu_only() -> bool:
    """Return whether no accelerator is available."""
    return select_device().type == "cpu"


def get_distributed_state() -> PartialState:
    """Return accelerate's state: the device, the rank and the process count."""
    return PartialState(cpu=is_cpu_only())


def load_for_training(model_name: str, config: RlhfConfig) -> CausalModel:
    """Load `model_name` with the dtype, sharding and LoRA adapter of `config`, and seed torch."""
    # TRL's trainers report their use unless this is set. The environment is read only at import.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.disable_progress_bars()
    # Trainable weights need float32. With LoRA, the frozen base weights do not.
    dtype = choose_dtype(config.dtype, select_device()) if config.lora_rank else torch.float32
    model = CausalModel(model_name, dtype, **build_sharding_options(config))
    if is_cpu_only() and is_mixed_precision(config):
        # The fused kernel's backward pass is several times slower on a CPU.
        model.network.set_attn_implementation("eager")
    torch.manual_seed(config.seed)
    model.network = _add_lora_adapter(model.network, config)
    if not config.shard:
        model.network.to(get_distributed_state().device)
    return model


def build_sharding_options(config: RlhfConfig) -> dict[str, Any]:
    """Return the `from_pretrained` options with which each process loads only its FSDP shard.

    Raises:
        InputError: If `config.shard` is set, and there is only one process.
    """
    if not config.shard:
        return {}
    process_count = get_distributed_state().num_processes
    if process_count == 1:
        raise InputError("shard: true needs several processes. Start it with `accelerate launch`.")
    return {"distributed_config": DistributedConfig(fsdp_size=process_count), "device_map": None}


def is_mixed_precision(config: RlhfConfig) -> bool:
    """Return whether training computes in bfloat16."""
    return choose_dtype(config.dtype, select_device()) == torch.bfloat16


def _add_lora_adapter(network: Any, config: RlhfConfig) -> Any:
    rank = config.lora_rank
    if not rank:
        return network
    lora_config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(network, lora_config)


def get_trainable_parameters(network: Any) -> Tensors:
    """Return the parameters of `network` that require gradients, by name."""
    return {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}


def get_microbatch_count(config: RlhfConfig) -> int:
    """Return the number of microbatches in a step, over all processes."""
    return int(get_distributed_state().num_processes * config.gradient_accumulation)


def build_common_arguments(config: RlhfConfig, work_directory: Path) -> dict[str, Any]:
    """Return the arguments that the configs of all trainers share."""
    return {
        "output_dir": str(work_directory),
        "use_cpu": is_cpu_only(),
        "bf16": is_mixed_precision(config),
        "learning_rate": config.effective_learning_rate,
        "gradient_accumulation_steps": config.gradient_accumulation,
        "activation_checkpointing": config.gradient_checkpointing,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "report_to": config.report_to,
        "seed": config.seed,
    }


def build_preference_arguments(config: RlhfConfig, work_directory: Path) -> dict[str, Any]:
    """Return the arguments that `RLOOConfig` and `DPOConfig` share."""
    reference_options = {"use_safetensors": True} | build_sharding_options(config)
    return build_common_arguments(config, work_directory) | {
        "disable_dropout": True,
        "router_aux_loss_coef": 0.0,
        "max_steps": config.steps,
        "pad_to_multiple_of": None if is_cpu_only() else "auto",
        # With LoRA, the reference is the same model with its adapter disabled.
        "model_init_kwargs": None if config.lora_rank else reference_options,
        "logging_steps": 1,
    }


def run_trainer(trainer: Any) -> None:
    """Train without printing metrics on stdout."""
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def gather_weights(parameters: Tensors) -> Tensors:
    """Return full CPU copies of `parameters` on the main process. Every rank must call this."""
    is_main_process = get_distributed_state().is_main_process
    weights = {}
    for name, parameter in parameters.items():
        tensor = gather_full_tensor(parameter)
        if is_main_process:
            weights[name] = tensor
    return weights


def save_merged_model(
    model_name: str, weights: Tensors, config: RlhfConfig, directory: Path
) -> None:
    """Save `model_name` with the trained `weights`, as a model that every backend can load.

    LoRA adapters are merged in float32, so that small updates are not rounded away. That happens
    on the CPU, because the merged model may not fit on one GPU.
    """
    model = CausalModel(model_name, torch.float32)
    network = _add_lora_adapter(model.network, config)
    for name, parameter in get_trainable_parameters(network).items():
        parameter.data = weights[name].float()
    if config.lora_rank:
        network = network.merge_and_unload()
    network.config.use_cache = True
    network.save_pretrained(directory)
    model.tokenizer.save_pretrained(directory)
