"""Import and export of files as people have them."""

from .archive import export_log
from .findings import Imported, Skipped
from .importing import import_files

__all__ = ["Imported", "Skipped", "export_log", "import_files"]
