"""The files of a model in a folder or on the Hugging Face hub, with neither torch nor transformers."""

import os


def file(model: str, name: str) -> str | None:
    """The path of one of the model's files, if it has that. The hub's client downloads it, or finds it in its cache."""
    if os.path.isdir(model):
        return path if os.path.isfile(path := os.path.join(model, name)) else None
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return str(huggingface_hub.hf_hub_download(model, name))
    except EntryNotFoundError:
        return None
