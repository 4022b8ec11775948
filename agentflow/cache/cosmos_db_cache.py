"""Left out. Importing it says what to use."""

from .cache_factory import _NO_COSMOS_DB

raise ImportError(_NO_COSMOS_DB)
