import random

import pytest
from transformers import AutoModelForCausalLM

from expost import Sampling
from expost.generator.backends.transformers.decoding import SequenceState, decode
from support import tiny

PROMPTS = [(5, 6, 7, 8), (9, 3)]


def make_sequences(sampling, count):
    return [
        SequenceState(prompt, 3 + seed % 7, sampling, random.Random(seed), lambda _: None)
        for prompt in PROMPTS
        for seed in range(count)
    ]


@pytest.fixture(params=["llama", "gpt2"])
def model(tmp_path, request):
    directory = tiny.save_causal_model(tmp_path, request.param, initializer_range=0.2)
    return AutoModelForCausalLM.from_pretrained(directory)


def test_sequences_that_share_a_row_decode_as_they_would_alone(model):
    # With two choices per token, sequences diverge at every depth.
    sampling = Sampling(top_k=2)
    together, alone = make_sequences(sampling, 12), make_sequences(sampling, 12)
    decode(model, together, set())
    for sequence in alone:
        decode(model, [sequence], set())
    assert [sequence.tokens for sequence in together] == [sequence.tokens for sequence in alone]
    assert len({tuple(sequence.tokens[:3]) for sequence in together}) > 2 * len(PROMPTS)


def test_equal_sequences_run_through_the_model_once(model):
    row_counts = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: row_counts.append(len(inputs[0]))
    )
    decode(model, make_sequences(Sampling(temperature=0), 8), set())
    assert set(row_counts) == {len(PROMPTS)}
