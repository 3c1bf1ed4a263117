"""Finding secrets, masking them in text and in events, and sealing what was masked."""

from .masking import MASK, mask, redact, redact_data, redact_record, stands_for_a_secret
from .sealing import keyed, lacks_key, token_for
from .secrets import is_secret_field
