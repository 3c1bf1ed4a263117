"""Import and export of files as people have them."""

from .note_files import export_notes
from .output import replacing
from .sources import require_present
