"""The table `[backends.cuda]` of the config."""

import pydantic


class Options(pydantic.BaseModel, extra="forbid", frozen=True):
    fusion: bool = pydantic.Field(default=True, description="Use one kernel for several ops where torch has one.")
    record: bool = pydantic.Field(default=True, description="Replay a CUDA graph, and launch no kernel from Python.")
