"""The `keysift` command. Each command imports what it needs when it runs."""

from keysift.cli.app import main

__all__ = ["main"]
