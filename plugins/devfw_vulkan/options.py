"""The table `[backends.vulkan]`."""

from pydantic import BaseModel, ConfigDict, Field


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    cooperative_matrix: bool = Field(True, description="Use tensor cores for float16 where the driver offers them.")
    calibrate: bool = Field(True, description="Time a few kernels at the first use of a GPU, for 3 s at most.")
    deterministic: bool = Field(False, description="Give the same bits in every run, at a cost to scatters that add.")
    fusion: bool = Field(True, description="Fuse pointwise ops into their neighbours.")
    tuned: bool = Field(True, description="Use the winners that `devfw tune` has measured on this device.")
