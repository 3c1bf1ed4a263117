"""A list as a table's rows come: of several sessions, newest first, or with links to parents."""

import math
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from unicodedata import normalize

from .shapes import PARENT_KEYS, SESSION_KEYS, id_in, layers, speaker_of
from .times import split_time, time_of
from .transcripts import Entry, Holder, Spool

_IDS = ("uuid", "messageId", "message_id", "id")
_LEAVES = ("currentId", "current_id", "current_node", "current_leaf_message_uuid")


def by_session(holder: Holder) -> Iterator[tuple[str | None, Holder]]:
    """Each conversation, oldest first, with the id that its rows give if there are several."""
    ids = filter(None, map(_session_of, holder.entries))
    first = next(ids, None)
    if all(id == first for id in ids):
        yield None, _oldest_first(holder)
        return
    places: dict[str | None, int] = {}

    def placed() -> Iterator[tuple[float, float, Entry]]:
        session, unanswered = None, set[str | None]()
        for at, entry in enumerate(holder.entries):
            is_turn = speaker_of(entry.value) == "user"
            # Some programs name the session only on the user's rows.
            answers_the_row_before = not is_turn and unanswered <= {session}
            session = _session_of(entry) or (session if answers_the_row_before else None)
            (unanswered.add if is_turn else unanswered.discard)(session)
            yield places.setdefault(session, len(places)), at, entry
        if None in places:
            apart = "the rows that name no session were kept apart, in one of their own"
            holder.findings.warn(apart)

    for _, own in groupby(_sorted(placed()), itemgetter(0)):
        one = replace(holder, entries=Spool(entry for _, entry in own))
        yield _session_of(next(iter(one.entries))), _oldest_first(one)


def _oldest_first(holder: Holder) -> Holder:
    if not _is_newest_first(holder.entries):
        return holder
    holder.findings.warn("the newest message came first, so the order was turned round")
    # Rows with equal times are turned round too, unless the oldest such group is in order already:
    # it begins with a prompt and ends with a reply.
    timed = (entry for entry in holder.entries if _time_of(entry))
    for _, together in groupby(timed, _time_of):
        roles = [speaker_of(entry.value) for entry in together]
    direction = 1 if roles[0] in ("system", "user") and roles[-1] == "assistant" else -1

    def placed() -> Iterator[tuple[float, float, Entry]]:
        time = math.inf
        for at, entry in enumerate(holder.entries):
            own = _time_of(entry)
            time = own or time
            is_prompt = own is None and speaker_of(entry.value) == "system"
            yield -math.inf if is_prompt else time, at * direction, entry

    return replace(holder, entries=Spool(entry for _, entry in _sorted(placed())))


def _is_newest_first(entries: Iterable[Entry]) -> bool:
    """Whether time runs backwards throughout. A reply may still follow the turn that it answers."""
    newer = last = math.inf
    before, steps_back = None, 0
    for entry in entries:
        if (time := _time_of(entry)) is None:
            continue
        role = speaker_of(entry.value)
        if time < last:
            newer, last, steps_back = last, time, steps_back + 1
        if time == last:
            before = role
        elif not (before == "user" and role in ("assistant", "tool") and time <= newer):
            return False
    return steps_back > 1


def _sorted(keyed: Iterable[tuple[float, float, Entry]]) -> Iterator[tuple[float, Entry]]:
    """By both keys, in a private temporary database, since a list may be of any size."""
    with closing(sqlite3.connect("")) as table:
        table.execute("CREATE TABLE entries (major, minor, entry)")
        rows = ((major, minor, pickle.dumps(entry)) for major, minor, entry in keyed)
        table.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
        for major, entry in table.execute("SELECT major, entry FROM entries ORDER BY major, minor"):
            yield major, pickle.loads(entry)


def _session_of(entry: Entry) -> str | None:
    id = id_in(layers(entry.value), SESSION_KEYS)
    return id and normalize("NFC", id.strip())


def _time_of(entry: Entry) -> float | None:
    given = (split_time(layer)[1] for layer in layers(entry.value))
    at = next(filter(None, map(time_of, given)), None)
    return at.timestamp() if at else None


def with_branches(holder: Holder, name: str | None) -> Iterable[Entry] | None:
    """The entries, each marked as live or abandoned. None, and a loss, if that is in doubt."""
    lose = holder.findings.lose_part
    which = f'conversation "{name}": ' if name else ""
    # Open WebUI lists the live branch, and keeps the whole tree under "history".
    history = holder.fields.get("history")
    about = history if isinstance(history, dict) else holder.fields
    if isinstance(every := about.get("messages"), dict) and len(every) > len(holder.entries):
        others = len(every) - len(holder.entries)
        lose(holder.line, f'{others} messages of other branches, under "history"')
    leaf = next((str(about[key]) for key in _LEAVES if about.get(key)), None)
    parents = (id_in(layers(entry.value), PARENT_KEYS) for entry in holder.entries)
    root = next(parents, None)
    # One parent for all is no tree: it may be the conversation's id.
    if all(parent == root for parent in parents):
        return holder.entries
    # A row and the message inside it may each have an id. Parents name those of their own kind.
    every_layer = (one for entry in holder.entries for one in enumerate(layers(entry.value)))
    are_inside = next(depth > 0 for depth, layer in every_layer if id_in([layer], PARENT_KEYS))
    tree, nodes, awaited = Tree(), [], set[str]()
    roots, linked, turns_linked = 0, False, False
    for entry in holder.entries:
        own = layers(entry.value)
        id, parent = id_in([*own[1:], own[0]] if are_inside else own, _IDS), id_in(own, PARENT_KEYS)
        if id in awaited:
            lose(entry.line, f"{which}a message comes before its parent. Put the oldest first")
            return None
        role = speaker_of(entry.value)
        if parent and parent in tree:
            linked, turns_linked = True, turns_linked or role == "user"
        elif parent:
            awaited.add(parent)
        if not any(layer.keys() & PARENT_KEYS for layer in own):
            parent = ""  # With no link at all, it follows the message before it.
        elif parent in (root, None):
            parent, roots = None, roots + 1
        nodes.append(tree.join(id, parent) if role == "tool" else tree.add(id, parent))
    if linked and roots > 1 and not (turns_linked or leaf):
        doubt = "several messages have no parent, so they may be edits of the first or follow it"
        lose(holder.line, f"{which}{doubt}. Give each its parent, or take the parents out")
        return None
    return tree.marked(holder.entries, nodes, leaf) if linked or leaf else holder.entries


class Tree:
    """Messages that point to their parents, added in the file's order.

    One whose parent is unknown, or "", follows the one before it. None begins the tree anew.
    """

    def __init__(self) -> None:
        self.last: int | None = None
        self._parents: list[int | None] = []
        self._nodes: dict[str, int | None] = {}

    def __contains__(self, id: str) -> bool:
        return id in self._nodes

    def add(self, id: str | None, parent: str | None) -> int:
        """A message where a branch may begin. Gives its node."""
        self._parents.append(None if parent is None else self._nodes.get(parent, self.last))
        self.last = len(self._parents) - 1
        self.join(id, "")
        return self.last

    def join(self, id: str | None, parent: str | None) -> int | None:
        """Something that stands or falls with its parent, as a result does with its call."""
        node = None if parent is None else self._nodes.get(parent, self.last)
        if id:
            self._nodes[id] = node
        return node

    def marked(
        self, entries: Iterable[Entry], nodes: Iterable[int | None], leaf: str | None = None
    ) -> Iterator[Entry]:
        """The entries, live if their nodes lead to `leaf`, or without one to the last node."""
        node, live = self._nodes.get(leaf or "", self.last), set[int | None]([None])
        while node is not None:
            live.add(node)
            node = self._parents[node]
        for entry, node in zip(entries, nodes, strict=True):
            yield entry._replace(live=node in live)
