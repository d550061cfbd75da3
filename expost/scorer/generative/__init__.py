"""Use a generative guard or chat model as a scorer, by the logits of its label tokens."""
