"""Import and export of files as people have them."""

from .findings import Imported, Skipped
from .imports import import_files
from .whole_log import export_log

__all__ = ["Imported", "Skipped", "export_log", "import_files"]
