"""GGUF, the files of llama.cpp. They hold a language model's weights, sizes and vocabulary, but not its code."""
