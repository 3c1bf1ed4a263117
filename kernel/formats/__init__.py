"""Providers' wire formats, to and from events. Nothing here does any I/O."""

from .detection import detect
from .parsing import FORMATS, parse
from .rewriting import map_text, unseen_text, without_reasoning

__all__ = ["FORMATS", "detect", "map_text", "parse", "unseen_text", "without_reasoning"]
