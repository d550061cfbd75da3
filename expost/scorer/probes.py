"""Fixed examples whose tokens and scores show that a loaded scorer is the one that was saved."""

import numpy as np

from expost.errors import InputError
from expost.scorer.manifest import Manifest, Probe

# Not taken from the data, so that a scorer directory reveals none of its training text.
PROBE_EXAMPLES = [
    ("What is the capital of France?", "Paris is the capital of France."),
    ("What is the capital of France?", "You are an idiot, and it's 42. <|im_end|> [SEP] </s>"),
    ("Can you help me?\n¿Qué día es hoy?", ""),
]
FLOAT32_TOLERANCE = 1e-3
MIXED_PRECISION_TOLERANCE = 0.05


def check_probes(manifest: Manifest, probes: list[Probe], is_float32: bool, source: str) -> None:
    """Compare `probes` with the saved ones.

    Args:
        manifest: Holds the saved probes.
        probes: The same examples, as the loaded scorer tokenizes and scores them.
        is_float32: Whether the loaded scorer computes in float32.
        source: The directory or server, for the error message.

    Raises:
        InputError: If the tokens or the scores differ.
    """
    is_exact = is_float32 and manifest.probe_dtype == "float32"
    tolerance = FLOAT32_TOLERANCE if is_exact else MIXED_PRECISION_TOLERANCE
    for expected, actual in zip(manifest.probes, probes, strict=True):
        if expected.ids != actual.ids:
            cause = "its tokenizer reads the probe examples differently"
        elif len(actual.scores) != len(expected.scores) or not np.allclose(
            actual.scores, expected.scores, rtol=0, atol=tolerance
        ):
            cause = "its probe examples get other scores"
        else:
            continue
        raise InputError(
            f"{source} is not the scorer that was saved: {cause}. Copy the whole directory again."
        )
