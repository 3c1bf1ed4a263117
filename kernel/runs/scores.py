"""Rating a run."""

from ..errors import InvalidInput, NotFound
from ..events import Record, Score
from ..inputs import check_count, check_score
from ..journal.pages import runs_begun
from ..journal.stream import Stream
from ..journal.view import View


def score(
    stream: Stream, name: str, value: float | str, run: int | None, comment: str | None
) -> Record:
    value = check_score(name, value)
    if run is not None:
        check_count("run", run, least=1)
    if not isinstance(comment, str | None):
        raise InvalidInput(f"A comment must be a str, not {comment!r}.")

    def decide(view: View) -> list[Score]:
        number = run or (view.head.run if view.head else 0)
        if not 0 < number <= runs_begun(stream.store, stream.id, view.seq):
            which = f"run {run}" if run else "current run"
            raise NotFound(
                f'Session "{stream.id}" has no {which} to score. `kernel runs` lists its runs.'
            )
        return [Score(name, value, number, comment)]

    return stream.transact(decide)[0]
