"""Pretrained models with fewer layers."""

from expost.utils.files import create_atomic_directory


def save_first_layers(name, layer_count, directory):
    """Save the first `layer_count` layers of model `name`, unless `directory` exists; return it."""
    if not directory.exists():
        import transformers

        (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
        model_class = getattr(transformers, architecture)
        with create_atomic_directory(directory, ()) as partial_directory:
            model = model_class.from_pretrained(name, num_hidden_layers=layer_count)
            model.save_pretrained(partial_directory)
            transformers.AutoTokenizer.from_pretrained(name).save_pretrained(partial_directory)
    return directory
