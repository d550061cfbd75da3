"""How much of the device's rate of matrix products a scorer uses."""

import torch
from common import time_call
from safetensors import safe_open

from expost.modeling.devices import choose_dtype, select_device
from expost.scorer.model.token_trie import TokenTrie

MATRIX_SIZES = {"cpu": 2048, "cuda": 8192}
REPEAT_COUNT = 5


def measure_peak_flops():
    """Return the best operations per second of a large square product, in the scorer's dtype."""
    device = select_device()
    size = MATRIX_SIZES[device.type]
    matrix = torch.randn(size, size, device=device, dtype=choose_dtype("auto", device))
    times = [time_call(lambda: (matrix @ matrix)[0, 0].item())[0] for _ in range(REPEAT_COUNT)]
    return 2 * size**3 / min(times)


def count_linear_weights(directory):
    with safe_open(directory / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if "embed" not in name]  # noqa: SIM118
        return sum(torch.Size(file.get_slice(name).get_shape()).numel() for name in names)


def measure_share_of_peak(directory, scorer, candidates):
    """Count only the linear layers' products, and each shared prefix of `candidates` once."""
    trie = TokenTrie()
    for candidate in scorer.renderer.render(candidates):
        trie.insert(candidate.windows[0].ids)
    seconds, _ = time_call(scorer.compute_logits, candidates)
    return 2 * count_linear_weights(directory) * len(trie) / seconds / measure_peak_flops()
