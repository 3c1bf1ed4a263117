"""Providers' wire formats, to and from events. Nothing here does any I/O."""

from .providers import FORMATS, detect, parse
from .wire import map_text, unseen_text, without_reasoning

__all__ = ["FORMATS", "detect", "map_text", "parse", "unseen_text", "without_reasoning"]
