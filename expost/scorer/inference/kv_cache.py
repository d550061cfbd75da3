"""The tensors of the KV cache, and its memory budget."""

import math
import os

import torch

from expost.errors import InputError
from expost.scorer.inference.page_table import PageTable
from expost.scorer.model.context_length import get_total_memory

BUDGET_VARIABLE = "EXPOST_SCORER_CACHE_GIB"
DEFAULT_MEMORY_SHARE = 0.2


class KVCache:
    """Per page: each layer's key and value, and the model's output after that token.

    The tensors double in size as pages come into use, up to `capacity` pages, and never shrink.
    So a scorer that reads only short rows does not reserve its whole budget.
    """

    def __init__(self, capacity: int):
        self.page_table = PageTable(capacity)
        # In the order in which a forward pass writes them.
        self._tensors: list[torch.Tensor] = []
        self._write_count = 0
        self._new_pages = torch.empty(0, dtype=torch.long)

    @property
    def byte_count(self) -> int:
        """The memory that the tensors hold."""
        return sum(tensor.nbytes for tensor in self._tensors)

    def start_forward(self, new_pages: torch.Tensor) -> None:
        """Start a forward pass whose tokens are to be stored in `new_pages`."""
        self._new_pages, self._write_count = new_pages, 0

    def append(self, *states: torch.Tensor) -> list[torch.Tensor]:
        """Store the pass's next `states`, each with one row per token, and return all pages."""
        return [self._write(state) for state in states]

    def read_outputs(self, pages: list[int]) -> torch.Tensor:
        """Return the rows `pages` of what each pass appends last, which is the model's output."""
        return self._tensors[-1][pages].cpu()

    def _write(self, state: torch.Tensor) -> torch.Tensor:
        index = self._write_count
        self._write_count += 1
        if index == len(self._tensors):
            self._tensors.append(state.new_empty(0, *state.shape[1:]))
        tensor, table = self._tensors[index], self.page_table
        if len(tensor) < table.peak_page_count:
            page_count = min(table.capacity, max(table.peak_page_count, 2 * len(tensor)))
            self._tensors[index] = tensor.new_empty(page_count, *tensor.shape[1:])
            self._tensors[index][: len(tensor)] = tensor
        return self._tensors[index].index_copy_(0, self._new_pages, state)


def compute_capacity(page_bytes: int, max_length: int, device: torch.device) -> int:
    """Return the number of pages within the budget, which must hold one window of `max_length`.

    Raises:
        InputError: If `EXPOST_SCORER_CACHE_GIB` is not a number, or is too small.
    """
    setting = os.environ.get(BUDGET_VARIABLE)
    if not setting:
        # A generator may already hold most of a GPU's memory.
        is_cuda = device.type == "cuda"
        memory_bytes = torch.cuda.mem_get_info(device)[0] if is_cuda else get_total_memory(device)
        return max(max_length, int(DEFAULT_MEMORY_SHARE * memory_bytes / page_bytes))
    try:
        capacity = int(float(setting) * 2**30 / page_bytes)
    except ValueError, OverflowError:
        raise InputError(f"{BUDGET_VARIABLE} is {setting!r}; expected a number of GiB.") from None
    if capacity < max_length:
        min_gib = math.ceil(1000 * max_length * page_bytes / 2**30) / 1000
        raise InputError(
            f"{BUDGET_VARIABLE} is {setting}, but one sequence of max_length={max_length} tokens "
            f"needs {min_gib}. Raise it, or unset it."
        )
    return capacity
