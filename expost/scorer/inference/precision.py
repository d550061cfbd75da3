"""Prepare a model for fast inference."""

import torch

from expost.modeling import packed_linear
from expost.scorer.model.scorer_model import ScorerModel


def prepare_for_inference(network: ScorerModel, dtype: torch.dtype, device: torch.device) -> None:
    """Convert `network` in place to `dtype` on `device`. It can then not be trained or saved."""
    model = network.model.eval().requires_grad_(False)
    network.compute_dtype = dtype
    # Only the matrix products need bfloat16 for speed; float32 elsewhere limits rounding errors.
    # Recurrent layers, which never pack, use their weights without calling the layer.
    # In float32, scoring's long batches gain nothing from packed weights.
    is_half = dtype != torch.float32 and packed_linear.is_supported(device, dtype)
    is_mixed = is_half and (network.packed or not network.is_causal)
    if is_mixed:
        # Packed attention converts its inputs. Other implementations need a single dtype.
        packed_linear.convert_linear_layers(
            model.base_model, dtype, dtype if network.packed else torch.float32
        )
    head_parameters = set(model.score.parameters()) if network.packed else set()
    # Loaded tensors map the weights' file, so they are copied: overwriting the file would otherwise
    # change the running model.
    for parameter in model.parameters():
        parameter_dtype = torch.float32 if is_mixed or parameter in head_parameters else dtype
        parameter.data = parameter.data.to(device, parameter_dtype, copy=True)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device, copy=True)
