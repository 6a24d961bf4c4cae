"""The table `[backends.vulkan]`."""

from pydantic import BaseModel, ConfigDict, Field


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    cooperative_matrix: bool = Field(True, description="Use tensor cores for float16 where the driver offers them.")
    fusion: bool = Field(True, description="Fuse pointwise ops into their neighbours.")
    tuned: bool = Field(True, description="Use the winners that `devfw tune` has measured on this device.")
