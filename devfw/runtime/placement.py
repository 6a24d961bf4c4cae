"""Where a model runs, and with which settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from devfw.backends import choice, config, registry
from devfw.backends.bound import Backend
from devfw.backends.names import Device, parse
from devfw.errors import ConfigError, DeviceError
from devfw.ir import Node
from devfw.program import Program
from devfw.store import Store
from devfw.target import Target


@dataclass(frozen=True, eq=False)
class Site:
    """One device as one model uses it."""

    backend: Backend
    target: Target
    options: object
    store: Store = field(default_factory=Store)

    @staticmethod
    def of(target: Target, table: Mapping[str, Any]) -> Site:
        return Site(registry.backend(target.kind), target, config.backend_options(target.kind, table, "options."))

    def objection(self, node: Node) -> str | None:
        return self.backend.objection(node, self.target, self.options)


@dataclass(frozen=True, eq=False)
class Placement:
    """`absent` holds the accelerators that the program is annotated for and that this machine lacks."""

    site: Site
    chosen_by: str
    precision: str
    strict: bool
    tables: Mapping[str, Mapping[str, Any]]
    absent: tuple[str, ...] = ()
    fallback_order: tuple[str, ...] = ("cpu", "reference")

    @cached_property
    def fallbacks(self) -> tuple[Site, ...]:
        """The sites that take over, in order. Their plugins are not even imported until something is declined."""
        kind, order = self.site.target.kind, self.fallback_order
        names = order[order.index(kind) + 1 :] if kind in order else order
        targets = [target for name in names for target in registry.available_targets(name)[:1]]
        return tuple(Site.of(target, self.tables.get(target.kind, {})) for target in targets)


@dataclass(frozen=True)
class Request:
    """The caller's keywords. The config decides those that are None."""

    device: Any = None
    precision: str | None = None
    strict: bool | None = None
    options: Mapping[str, Any] | None = None

    def place(self, program: Program | None = None) -> Placement:
        settings = config.current()
        precision = settings.precision if self.precision is None else config.checked_precision(self.precision)
        annotated = {name: _existing(name) for name in (program.accelerators if program else ())}
        chosen = choice.choose(self.device, settings, [device for device in annotated.values() if device])
        tables = self._tables(chosen.target.kind, settings)
        return Placement(
            Site.of(chosen.target, tables.get(chosen.target.kind, {})),
            chosen.chosen_by,
            precision,
            settings.strict if self.strict is None else bool(self.strict),
            tables,
            tuple(name for name, device in annotated.items() if device is None),
        )

    def _tables(self, chosen: str, settings: config.Config) -> dict[str, Mapping[str, Any]]:
        """Options by backend name: the caller's, laid over the config's."""
        options = {} if self.options is None else self.options
        if not isinstance(options, Mapping):
            raise ConfigError(f"options must be a dict, such as {{'threads': 4}}, not {options!r}")
        named = {key: table for key, table in options.items() if key in registry.names() and isinstance(table, Mapping)}
        own = {key: value for key, value in options.items() if key not in named}
        tables = dict(settings.backends)
        for name, table in (*config.checked_tables(named, "options.").items(), (chosen, own)):
            tables[name] = {**tables.get(name, {}), **table}
        return tables


def _existing(annotation: str) -> Device | None:
    try:
        device = parse(annotation)
    except DeviceError:
        return None
    return device if device.exists else None
