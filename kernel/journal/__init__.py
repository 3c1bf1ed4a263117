"""Reading and writing a log's sessions, and what is kept of them between uses."""

from .blocks import around as blocks_around
from .family import descendants, origin, parent_of, root_of
from .journal import Journal, Policy, masked, size_of
from .pages import lineage, log_records, runs_begun
from .stream import Stream, undamaged
from .view import View
