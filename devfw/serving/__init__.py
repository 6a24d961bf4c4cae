"""A language model behind OpenAI's HTTP interface. It needs the extra `serve`."""
