"""Providers' wire formats, to and from events. Nothing here does any I/O."""

from .detection import detect
from .editing import map_text, unseen_text, without_reasoning
from .parsing import FORMATS, parse

__all__ = ["FORMATS", "detect", "map_text", "parse", "unseen_text", "without_reasoning"]
