"""Every error that devfw raises on purpose."""


class Error(Exception):
    """The base of them all. The message says what was wrong and what to do."""


class DeviceError(Error):
    """A device is misnamed, missing or lost."""


class OutOfMemory(DeviceError):
    """The device, or the host, cannot hold the model."""


class ConfigError(Error):
    """A config file, an environment variable or an option is wrong."""


class InputError(Error):
    """A call's arguments do not fit the model. The model is still usable."""


class ProgramError(Error):
    """A program or its file is unreadable, damaged or inconsistent."""


class Unsupported(Error):
    """devfw or one backend cannot run this. A backend's `init` raises it to decline a graph."""


class BackendError(Error):
    """A backend failed in a way that it did not explain. The cause is chained."""


class FallbackWarning(UserWarning):
    """Some of a model, or all of it, runs elsewhere than it was meant to. The results are still right."""


def index_out_of_range(source: str, size: int) -> InputError:
    """The error for a `gather` or `scatter` index outside its axis, worded alike on every backend."""
    return InputError(
        f"index out of range in {source or 'a gather or scatter'}: the axis has {size} entries. "
        "Check the ids, positions or indices in the inputs."
    )
