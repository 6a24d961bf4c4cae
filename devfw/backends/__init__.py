"""Devices and the plugins behind them: their names, the registry, the config, and the choice among them."""
