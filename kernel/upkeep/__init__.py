"""Looking after a log: verify, back up, recover, erase and copy."""

from .backup import restore, rotate
from .erase import SEARCH, SEARCH_VERSION, expire, remove_entries
from .recover import recover as recover_log
from .verify import require_sound
