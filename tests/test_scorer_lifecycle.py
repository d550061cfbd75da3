"""A scorer can be replaced on disk, and released, while a service runs."""

import asyncio
import shutil
import threading
import weakref

import numpy as np
import pytest

from expost import Scorer
from expost.errors import InputError, ScorerError
from expost.scorer import scorer as scorer_module
from expost.scorer.manifest import FILE_NAME, Manifest
from support import tiny

CANDIDATES = [("question 1 1", tiny.GOOD)]


def test_close_releases_the_model_and_its_thread(scorer_directory):
    threads = set(threading.enumerate())
    with Scorer.load(scorer_directory, "float32") as scorer:
        asyncio.run(scorer.score_async(CANDIDATES, [scorer.create_cache()]))
        model = weakref.ref(scorer.engine.model)
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith("expost-"):
            thread.join(10)
            assert not thread.is_alive()
    assert model() is None and not asyncio.run(scorer.is_up())
    with pytest.raises(ScorerError, match="closed"):
        scorer.score_many(CANDIDATES)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_overwriting_weights_leaves_a_loaded_scorer_unchanged(scorer_directory, tmp_path, dtype):
    directory = shutil.copytree(scorer_directory, tmp_path / "scorer")
    scorer = Scorer.load(directory, dtype)
    expected = scorer.score_many(CANDIDATES)
    path = directory / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(scorer.score_many(CANDIDATES), expected)


def test_a_directory_that_is_replaced_during_loading_is_refused(
    causal_scorer_directory, tmp_path, monkeypatch
):
    directory = shutil.copytree(causal_scorer_directory, tmp_path / "scorer")

    def replace_manifest(*arguments):
        manifest = Manifest.read(directory).model_copy(update={"fingerprint": "other"})
        (directory / FILE_NAME).write_text(manifest.model_dump_json())

    monkeypatch.setattr(scorer_module, "check_probes", replace_manifest)
    with pytest.raises(InputError, match="replaced while it was loading"):
        Scorer.load(directory)
