"""Every option, written once for the flags, the config file and Python."""

from saliency_cli.settings.fields import About, Scope, Settings, about

__all__ = ["About", "Scope", "Settings", "about"]
