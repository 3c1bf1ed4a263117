"""Messages that point to their parents: which are on the live branch, and which were abandoned."""

from collections.abc import Iterable

from .findings import Findings
from .shapes import PARENT_KEYS, id_in, layers, speaker_of
from .spool import Spool
from .transcripts import Entry, Holder

_IDS = ("uuid", "messageId", "message_id", "id")
_LEAVES = ("currentId", "current_id", "current_node", "current_leaf_message_uuid")


class Doubtful(Exception):
    """The links of the conversation at `line` leave its live branch in doubt."""

    def __init__(self, line: int | None, reason: str) -> None:
        super().__init__(reason)
        self.line = line


class Tree:
    """Filled in a file's order. A message whose parent is unknown follows the one before it.

    A parent of None begins the conversation anew.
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

    def live(self, leaf: str | None = None) -> set[int | None]:
        """The nodes that lead to `leaf`, or else to the last one."""
        node, found = self._nodes.get(leaf or "", self.last), set[int | None]([None])
        while node is not None:
            found.add(node)
            node = self._parents[node]
        return found


def marked(holder: Holder, findings: Findings) -> Iterable[Entry]:
    """The holder's entries, each marked as live or not."""
    # Open WebUI lists the live branch, and keeps the whole tree under "history".
    history = holder.fields.get("history")
    about = history if isinstance(history, dict) else holder.fields
    if isinstance(every := about.get("messages"), dict) and len(every) > len(holder.entries):
        others = len(every) - len(holder.entries)
        findings.lose_part(holder.line, f'{others} messages of other branches, under "history"')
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
            raise Doubtful(entry.line, "a message comes before its parent. Put the oldest first")
        role = speaker_of(entry.value)
        if parent and parent in tree:
            linked, turns_linked = True, turns_linked or role == "user"
        elif parent:
            awaited.add(parent)
        if not any(layer.keys() & PARENT_KEYS for layer in own):
            parent = ""
        elif parent in (root, None):
            parent, roots = None, roots + 1
        nodes.append(tree.join(id, parent) if role == "tool" else tree.add(id, parent))
    if not (linked or leaf):
        return holder.entries
    if roots > 1 and not (turns_linked or leaf):
        raise Doubtful(
            holder.line,
            "several messages have no parent, so they may be edits of the first or follow it. "
            "Give each its parent, or take the parents out",
        )
    live, entries = tree.live(leaf), Spool[Entry]()
    for entry, node in zip(holder.entries, nodes, strict=True):
        entries.add(entry._replace(live=node in live), entry.size)
    return entries
