from .._services.iostream import IOConsole

__all__ = ["IOConsole"]
