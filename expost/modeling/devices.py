"""Device and dtype selection, and user-facing errors for model loading."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError

from expost.errors import InputError, get_first_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# No pickles, and no code from a model's repository.
SAFE_LOADING = {"use_safetensors": True, "trust_remote_code": False}


def select_device() -> torch.device:
    """Return the available accelerator, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve the dtype `name`. "auto" is bfloat16 if `device` supports it natively."""
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise InputError(f"unknown dtype {name!r}. Use auto, {' or '.join(DTYPES)}.")
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and bool(
            torch.cpu.get_capabilities().get("avx512_bf16")
        )
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


@contextmanager
def translate_oom_error(advice: str) -> Iterator[None]:
    """Translate a GPU out-of-memory error into an `InputError` that ends with `advice`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(f"the GPU ran out of memory. {advice}") from error


@contextmanager
def translate_load_error(name: object) -> Iterator[None]:
    """Translate an error from loading the model `name` into an `InputError`."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"can't load the model {name}: {get_first_line(error)}\n"
            "Give a Hugging Face name or a directory, with weights in safetensors."
        ) from error
