"""Finding, reading and checking the config file."""

from __future__ import annotations

import codecs
import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import pydantic

from devfw.backends import registry, selection
from devfw.errors import ConfigError, DeviceError, Error
from devfw.support.wording import suggestion

PRECISIONS = ("native", "fp32", "fp16")
_FILE_NAMES = ("devfw.toml", "devfw.json")
_MAX_BYTES = 1 << 22

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class _File(pydantic.BaseModel):
    device: Any = None
    precision: Any = "native"
    strict: bool = False
    backends: dict[str, dict[str, Any]] = {}


class _NoOptions(pydantic.BaseModel):
    pass


@dataclass(frozen=True)
class Config:
    """A checked config. `device` lists alternatives, and is empty if the file names none."""

    path: Path | None = None
    device: tuple[Any, ...] = ()
    precision: str = "native"
    strict: bool = False
    backends: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def current() -> Config:
    """The config in force. It is looked for afresh each time, as the folder and the environment may have changed."""
    if named := os.environ.get("DEVFW_CONFIG", "").strip():
        try:
            return read(os.path.expanduser(named))
        except ConfigError as error:
            raise ConfigError(f"DEVFW_CONFIG: {error}") from error
    for path in _candidates():
        if os.path.isfile(path) and (path.name != "pyproject.toml" or _has_section(path)):
            return read(path)
    return Config()


def _candidates() -> Iterator[Path]:
    try:
        folders = [Path.cwd(), *Path.cwd().parents]
    except OSError:  # The working folder was deleted.
        folders = []
    for folder in folders:
        yield from (folder / name for name in (*_FILE_NAMES, "pyproject.toml"))
    user = platformdirs.user_config_path("devfw", appauthor=False)
    yield from (user / name for name in (*_FILE_NAMES, "config.toml"))


def _has_section(pyproject: Path) -> bool:
    """Whether the file has settings for devfw. The faults of one that has none are not devfw's to report."""
    text = ""
    try:
        text = _text(pyproject)
        return _section(_parse(pyproject, text)) is not None
    except ConfigError:
        return "tool.devfw" in text


def _section(document: Mapping[str, Any]) -> Any:
    tools = document.get("tool")
    return tools.get("devfw") if isinstance(tools, dict) else None


def read(path: str | os.PathLike[str]) -> Config:
    """The config in a TOML or JSON file, or in the `[tool.devfw]` of one."""
    path = Path(path)
    try:
        document = _parse(path, _text(path))
        section = _section(document)
        if section is None and path.name == "pyproject.toml":
            raise ConfigError("it has no [tool.devfw] table")
        return _checked(path, document if section is None else section)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def _text(path: Path) -> str:
    """The file's text, however an editor or a shell saved it."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"the file cannot be read: {error.strerror}") from error
    if len(content) > _MAX_BYTES:
        raise ConfigError("the file is far too large to be a config")
    # JSON's detection serves TOML too. Valid keys and values are ASCII, so a legacy code page only garbles comments.
    text = codecs.decode(content, json.detect_encoding(content), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ").rstrip("\x1a")


def _parse(path: Path, text: str) -> dict[str, Any]:
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(text)
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}") from error
    if not isinstance(document, dict):
        raise ConfigError('it must hold an object, such as {"device": "auto"}')
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def _checked(path: Path, document: object) -> Config:
    settings = _validated(_File, document, "")
    try:
        device = () if settings.device is None else selection.parse_request(settings.device)
    except DeviceError as error:
        raise ConfigError(f"device: {error}") from error
    backends = checked_tables(settings.backends, "backends.")
    return Config(path, tuple(device), checked_precision(settings.precision), settings.strict, backends)


def _validated(schema: type[Schema], table: object, prefix: str) -> Schema:
    if not isinstance(table, Mapping):
        raise ConfigError(f"{prefix.rstrip('.') or 'the settings'} must be a table of keys, not {table!r}")
    keys = [info.alias or name for name, info in schema.model_fields.items()]
    for key in table:
        if key not in keys:
            raise ConfigError(f"unknown key {prefix + str(key)!r}. {suggestion(key, keys)}")
    try:
        checked = schema.model_validate(
            {key: value.strip() if isinstance(value, str) else value for key, value in table.items()}
        )
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = prefix + ".".join(map(str, first["loc"]))
        raise ConfigError(f"{key}: {first['msg']} (got {first['input']!r})") from error
    for key, value in checked.model_dump(by_alias=True).items():
        if isinstance(table.get(key), bool) and type(value) in (int, float):  # pydantic would read true as 1.
            raise ConfigError(f"{prefix}{key}: it takes a number, not {str(table[key]).lower()}")
    return checked


def checked_precision(precision: object) -> str:
    name = str(precision).strip().lower()
    if name not in PRECISIONS:
        raise ConfigError(f"precision: {precision!r} is not a precision. {suggestion(name, PRECISIONS)}")
    return name


def checked_tables(tables: Mapping[str, Mapping[str, Any]], prefix: str) -> dict[str, Mapping[str, Any]]:
    """Options by backend name. Those of a backend that cannot be loaded here pass unchecked."""
    checked = {}
    for written, table in tables.items():
        name = written.strip().lower()
        if name not in registry.names():
            raise ConfigError(f"unknown backend {prefix + written!r}. {suggestion(name, registry.names())}")
        if name in checked:
            raise ConfigError(f"{prefix}{name} is given twice")
        checked[name] = table
        try:
            backend_options(name, table, f"{prefix}{name}.")
        except ConfigError:
            raise
        except Error:
            continue
    return checked


def backend_options(name: str, table: Mapping[str, Any], prefix: str = "") -> pydantic.BaseModel | None:
    """What the hooks of the backend `name` receive as `options`."""
    backend = registry.backend(name)
    if not backend.has("options_model"):
        _validated(_NoOptions, table, prefix)
        return None
    schema = backend.call("options_model")
    if not (isinstance(schema, type) and issubclass(schema, pydantic.BaseModel)):
        raise backend.failure("options_model", TypeError(f"it gave {schema!r}, which is no pydantic model class"))
    return _validated(schema, table, prefix)
