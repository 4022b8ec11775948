"""Loopback stand-ins for the providers. Each refuses what its provider is documented to refuse."""

from .common import Broken, Raw, Said
from .server import ALL, NATIVE_APIS, Vendor

__all__ = ["ALL", "NATIVE_APIS", "Broken", "Raw", "Said", "Vendor"]
