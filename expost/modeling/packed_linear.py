"""Fast matrix products for inference on a CPU."""

import torch


class PackedLinear(torch.nn.Module):
    """A linear layer whose weight is prepacked for oneDNN's matrix multiplication kernel.

    Without prepacking, every call reorders the weight, which dominates the time for short inputs.
    """

    def __init__(self, layer: torch.nn.Linear, dtype: torch.dtype, output_dtype: torch.dtype):
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(
            layer.weight.detach().to(dtype)
        )
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self.in_features, self.output_dtype = layer.in_features, output_dtype
        # Some models infer their dtype from a layer's `weight`.
        self.weight = torch.empty(0)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Apply the layer in the dtype of its weight, and cast the result to `output_dtype`."""
        linear = torch.ops.mkldnn._linear_pointwise
        outputs = linear(
            inputs.to(self.packed_weight.dtype), self.packed_weight, self.bias, "none", [], ""
        )
        return outputs.to(self.output_dtype)


def is_supported(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `PackedLinear` supports `device` and `dtype`."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float32:
        return bool(torch.cpu.get_capabilities().get("avx2"))
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def convert_linear_layers(
    model: torch.nn.Module, dtype: torch.dtype, output_dtype: torch.dtype
) -> None:
    """Replace every `Linear` in `model` in place. The model can no longer be trained or saved."""
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear:
            model.set_submodule(name, PackedLinear(module, dtype, output_dtype))
