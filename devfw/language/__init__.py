"""Text from Hugging Face causal language models. It needs the extra `generate`."""

from devfw.language.model import LanguageModel, generate

__all__ = ["LanguageModel", "generate"]
