"""Open the parts of a saved scorer: its manifest, its renderer and an engine."""

import json
import logging
from pathlib import Path

import torch
from tokenizers import Tokenizer
from yarl import URL

from expost.modeling.devices import choose_dtype, select_device
from expost.scorer.inference.engine import Engine
from expost.scorer.inference.model_runner import ModelRunner
from expost.scorer.inference.precision import prepare_for_inference
from expost.scorer.inference.suffix_engine import SuffixEngine
from expost.scorer.inference.vllm_engine import PoolingServer
from expost.scorer.manifest import SUMMARY_FILE_NAME, Manifest
from expost.scorer.model.backbone import load_trained_model
from expost.scorer.model.scorer_model import ScorerModel
from expost.scorer.tokenization import Renderer

log = logging.getLogger(__name__)


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest, and use the summary's pass rate for each criterion without a base rate.

    Raises:
        InputError: If `directory` is not a scorer, or its manifest is damaged.
    """
    manifest = Manifest.read(directory)
    base_rates = {}
    for name, head in manifest.criteria.items():
        if head.base_rate is not None:
            continue
        try:
            summary = json.loads((directory / SUMMARY_FILE_NAME).read_bytes())
            pass_rate = summary["criteria"][name]["pass_rate"]
        except OSError, ValueError, LookupError, TypeError:
            continue  # The summary is optional, and is empty if there were no test rows.
        if isinstance(pass_rate, int | float) and 0 <= pass_rate <= 1:
            base_rates[name] = pass_rate
    return manifest.update_heads("base_rate", base_rates)


def open_engine(
    directory: Path, manifest: Manifest, dtype: str, url: str | None = None
) -> tuple[Renderer, Engine]:
    """Load the model in `directory` into this process, or connect to the server that runs it.

    Args:
        directory: A scorer directory that holds at least the model.
        manifest: Its manifest.
        dtype: The precision of a model in this process.
        url: A vLLM pooling runner, or another address for `manifest.chat_server`.

    Raises:
        InputError: If the model can't be loaded, or vLLM can't run it.
        ScorerError: If the chat server is unreachable.
    """
    engine: Engine
    if server := manifest.chat_server:
        from expost.scorer.generative.server import ChatServerEngine, make_byte_tokenizer

        server = server.model_copy(update={"url": url or server.url})
        log.info("Scoring with %s at %s.", server.model, URL(server.url).with_user(None))
        tokenizer, engine = make_byte_tokenizer(), ChatServerEngine(server)
    elif url is not None:
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        engine = PoolingServer(url, manifest)
    else:
        tokenizer, engine = _load_local_model(directory, manifest, dtype)
    if manifest.template.suffixes:
        engine = SuffixEngine(engine, manifest.template.suffixes)
    return Renderer(tokenizer, manifest.template, manifest.max_length), engine


def _load_local_model(directory: Path, manifest: Manifest, dtype: str) -> tuple[Tokenizer, Engine]:
    device = select_device()
    compute_dtype = choose_dtype(dtype, device)
    weight_dtype = torch.float32 if device.type == "cpu" else compute_dtype
    model, tokenizer = load_trained_model(directory, weight_dtype)
    network = ScorerModel(model, manifest.packed, manifest.template.answer_type)
    prepare_for_inference(network, compute_dtype, device)
    return tokenizer.backend_tokenizer, ModelRunner(network, manifest.max_length)
