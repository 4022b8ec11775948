from .._services.iostream import InputStream, IOStream, OutputStream

__all__ = ["IOStream", "InputStream", "OutputStream"]
