"""A log's URL, taken apart so that nothing else ever holds it with its password."""

import re
from hashlib import sha256
from urllib.parse import quote, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...errors import InvalidInput

DEFAULT_SCHEMA = "kernel"
_DERIVED = "_derived"
# With the suffix, this fills the 63 bytes after which the server would cut a name short.
_SCHEMA = re.compile(r"[a-z_][a-z0-9_]{0,54}")
# Any other @ means that a password's tail would be taken for a host, and shown as one.
_ONE_AT_SIGN = re.compile(r"([^@/?]*@)?[^@]*")


class Address:
    """`name` is the URL without its secrets, and `parameters` are libpq's."""

    def __init__(self, url: str) -> None:
        rest = url.partition("://")[2]
        place, _, query = rest.partition("?")
        pairs = [pair for pair in query.split("&") if pair]
        schemas = [unquote(pair.partition("=")[2]) for pair in pairs if pair.startswith("schema=")]
        others = "&".join(pair for pair in pairs if not pair.startswith("schema="))
        parameters = _parse(f"postgresql://{place}?{others}")
        if parameters is None or not _ONE_AT_SIGN.fullmatch(rest):
            raise InvalidInput(
                "The PostgreSQL URL is malformed or has an unknown parameter. Write it as "
                "postgresql://USER:PASSWORD@HOST:PORT/DATABASE?schema=NAME, and percent-encode "
                "any @ / ? % & or space in a password."
            )
        self.parameters = parameters
        self.schema = _checked(schemas[-1] if schemas else DEFAULT_SCHEMA)
        self.derived_schema = self.schema + _DERIVED
        self.name = _name(parameters, self.schema)

    def lock(self, purpose: str) -> int:
        """The key of an advisory lock that belongs to this log alone."""
        return int.from_bytes(sha256(f"{self.schema} {purpose}".encode()).digest()[:8]) >> 1


def _parse(url: str) -> dict[str, str] | None:
    """None rather than libpq's error, which quotes the URL."""
    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        return None
    return parameters if re.fullmatch(r"[0-9,]*", parameters.get("port", "")) else None


def _checked(schema: str) -> str:
    shared = schema in ("public", "information_schema") or schema.startswith("pg_")
    if shared or schema.endswith(_DERIVED) or not _SCHEMA.fullmatch(schema):
        raise InvalidInput(
            "A log needs a schema of its own. In ?schema=NAME, use up to 55 lower-case letters, "
            f"digits and underscores, and not public, pg_* or *{_DERIVED}."
        )
    return schema


def _name(parameters: dict[str, str], schema: str) -> str:
    user, host, port, database = (
        quote(parameters.get(part, ""), safe=",:") for part in ("user", "host", "port", "dbname")
    )
    host = f"[{host}]" if ":" in host else host
    query = "" if schema == DEFAULT_SCHEMA else f"?schema={schema}"
    return f"postgresql://{user and user + '@'}{host}{port and ':' + port}/{database}{query}"
