"""Text as search reads it: an event's text, its terms, and the part of it that a hit shows.

Spaced scripts give stemmed words. Korean, Chinese, Japanese and Thai give pairs of characters,
which find a word inside a compound or before a particle without a dictionary. The terms are the
same on every backend.
"""

import json
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

import snowballstemmer

from kernel.events import Event, Failure, Note, Reply, ToolCall, ToolResult, UserTurn
from kernel.redaction import redact

_MOST_SEARCHED = 1_000_000
_MOST_SHOWN = 1000
_LEAD_IN = 150
_ESCAPE = re.compile(r"\\(.)")
_LONGEST_TERM = 64
# Normalising sorts combining marks, in quadratic time when a word is nothing else.
_LONGEST_WORD = 256
_MOST_QUERY_TERMS = 64

_HANGUL = "가-힣\u1100-\u11ff\u3131-\u318e"
_UNSPACED = "\u0e01-\u0e4e\u3041-\u309a\u30a1-\u30fa\u30fc\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
# `\w` leaves out combining marks, which would cut accented and Indic words in pieces.
_MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0981-\u0df3"
_LETTERS = rf"(?:[^\W_{_HANGUL}{_UNSPACED}]++|[{_MARKS}])++"
_WORD = re.compile(
    rf"\d{{1,3}}(?:,\d{{3}}){{1,6}}(?!\d)|{_LETTERS}(?:['’](?:s|t|m|d|re|ve|ll)\b)?"
    rf"|[{_HANGUL}]{{1,{_LONGEST_WORD}}}|[{_UNSPACED}]{{1,{_LONGEST_WORD}}}"
)
_IS_HANGUL = re.compile(f"[{_HANGUL}]").match
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
_NUMBER_INSIDE = re.compile(r"\d{3,}")
# Folding can bring in ASCII marks and spaces, as ⑴ gives (1), and an index would split at them.
_NOT_OF_A_TERM = re.compile(r"'(?:s|m|d|re|ve|ll)$|[^a-z0-9\x80-\U0010ffff]")
_ACCENT = re.compile("[\u0300-\u036f]")


def searchable_text(event: Event) -> str:
    """Masked, and empty for an event that is no turn, call, result, failure or note."""
    text = ""
    match event := redact(event):
        case UserTurn() | Reply() | Note():
            text = event.text
        case ToolResult() if event.output is not None or event.error is not None:
            text = _unescaped(event.text)
        case ToolCall(arguments=given):
            written = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            text = f"{event.name} {_unescaped(written)}"
        case Failure():
            text = event.error
    return text[:_MOST_SEARCHED]


def _unescaped(text: str) -> str:
    """JSON without its escapes, which hide Korean and glue an `n` to a line's first word."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[", '"')):
        return text
    with suppress(ValueError, RecursionError):
        readable = json.dumps(json.loads(text), ensure_ascii=False)
        return _ESCAPE.sub(lambda escape: " " if escape[1] in "nrt" else escape[0], readable)
    return text


def best_span(text: str, rarity: Mapping[str, float]) -> tuple[int, int]:
    """All of a short text; of a long one, the stretch with the most telling terms."""
    if len(text) <= _MOST_SHOWN:
        return 0, len(text)
    window: deque[tuple[int, str]] = deque()
    counts: Counter[str] = Counter()
    best, best_start = 0.0, 0
    for start, _, term in matches(text, rarity):
        window.append((start, term))
        counts[term] += 1
        while start - window[0][0] > _MOST_SHOWN - 2 * _LEAD_IN:
            counts[window.popleft()[1]] -= 1
        score = sum(rarity[term] for term, count in counts.items() if count)
        if score > best:
            best, best_start = score, window[0][0]
    start = min(max(best_start - _LEAD_IN, 0), len(text) - _MOST_SHOWN)
    return start, start + _MOST_SHOWN


def excerpt(event: Event, span: tuple[int, int]) -> str:
    """That span of the event's searchable text, with a mark where more was left out."""
    text, (start, end) = searchable_text(event), span
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")


def text_terms(text: str) -> list[str]:
    """The terms under which a text is found, in order."""
    return [term for word in _WORD.findall(text) for term in _terms(word)]


def topic_term(text: str) -> str:
    """What a text says first that it is about: its label ("Kim: ...") or else its first word."""
    opening = text[:_LONGEST_TERM]
    label, colon, _ = opening.partition(": ")
    words = _WORD.findall(label)[-1:] if colon else _WORD.findall(opening)[:1]
    return next((term for word in words for term in _terms(word)), "")


def query_terms(query: str, *, stop_words: bool = False) -> list[str]:
    """The distinct terms that a query looks for; those that say little only with `stop_words`."""
    terms: dict[str, None] = {}
    for word in filter(None, map(_folded, _WORD.findall(query))):
        if _IS_HANGUL(word):
            stem = _without_ending(word)
            if stop_words or _KOREAN_STOP_WORDS.isdisjoint((word, stem)):
                # What looks like a particle may be half of the word, as in 회의.
                terms.update(dict.fromkeys(_pairs(stem) or [stem, *_pairs(word[:2])]))
        elif _IS_UNSPACED(word):
            terms.update(dict.fromkeys(_pairs(word) or [word]))
        elif stop_words or word not in _STOP_WORDS:
            terms[_stem(word)] = None
    # A pasted document asks its question at the start or at the end.
    half, listed = _MOST_QUERY_TERMS // 2, list(terms)
    return listed[:half] + listed[half:][-half:]


def matches(text: str, terms: Collection[str]) -> Iterator[tuple[int, int, str]]:
    """The start and end of each word of `text` that has one of `terms`, with that term."""
    for word in _WORD.finditer(text):
        for term in _terms(word[0]):
            if term in terms:
                within = word[0].find(term) if _IS_UNSPACED(term) else -1
                start = word.start() + max(within, 0)
                yield start, word.end() if within < 0 else start + len(term), term


def _terms(word: str) -> tuple[str, ...]:
    return _cached_terms(word) if len(word) <= _LONGEST_TERM else _word_terms(word)


def _word_terms(word: str) -> tuple[str, ...]:
    if not (word := _folded(word)):
        return ()
    if _IS_HANGUL(word):
        stem = _without_ending(word)
        return (*_pairs(word), stem) if len(stem) == 1 else _pairs(word)
    if _IS_UNSPACED(word):
        return (*_pairs(word), *word)
    numbers = () if word.isdigit() else _NUMBER_INSIDE.findall(word[:_LONGEST_TERM])
    return (_stem(word), *numbers)


_cached_terms = lru_cache(maxsize=100_000)(_word_terms)


def _folded(word: str) -> str:
    if not word.isascii():
        word = _ACCENT.sub("", unicodedata.normalize("NFKD", word[:_LONGEST_WORD]).casefold())
        word = unicodedata.normalize("NFC", word).replace("’", "'")
    return _NOT_OF_A_TERM.sub("", word.lower())


def _stem(word: str) -> str:
    word = word[:_LONGEST_TERM]
    if not (word.isascii() and word.isalpha()):
        return word
    # A stemmer holds state, so threads cannot share one.
    return str(snowballstemmer.stemmer("english").stemWord(_BASE_FORMS.get(word, word)))


def _pairs(word: str) -> tuple[str, ...]:
    return tuple(word[index : index + 2] for index in range(len(word) - 1))


def _without_ending(word: str) -> str:
    for length in range(min(len(word) - 1, 6), 0, -1):
        if word[-length:] in _KOREAN_ENDINGS:
            return word[:-length]
    return word


# What search knows of English and Korean: small words, irregular forms and endings.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_STOP_WORDS = _words(
    """
    a an the this that these those some any each every all both other another such
    i me my mine myself we us our ours you your yours he him his himself she her hers herself
    it its itself they them their theirs themselves
    what which who whom whose when where why how
    am is are was were be been being have has had having do does did doing done
    will would shall should can could might must
    isnt arent wasnt werent dont doesnt didnt havent hasnt wont cant couldnt
    and or but if because as so than then though while nor not no
    of at by for with about into through during before after to from up down in out on off over
    between again there here very too also just ever many much more most please
    """
)

# A stemmer strips suffixes, so it cannot know these.
_BASE_FORMS = {
    form: forms.split("/")[0]
    for forms in _words(
        """
        become/became begin/began/begun break/broke/broken bring/brought build/built buy/bought
        catch/caught choose/chose/chosen come/came draw/drew/drawn drink/drank drive/drove/driven
        eat/ate/eaten fall/fell/fallen feed/fed feel/felt fight/fought find/found fly/flew/flown
        forget/forgot/forgotten freeze/froze/frozen get/got/gotten give/gave/given go/went/gone/goes
        grow/grew/grown hear/heard hide/hid/hidden hold/held keep/kept know/knew/known lead/led
        learn/learnt leave/left lend/lent lose/lost make/made mean/meant meet/met pay/paid
        ride/rode/ridden run/ran say/said see/saw/seen sell/sold send/sent shoot/shot show/shown
        sing/sang/sung sit/sat sleep/slept speak/spoke/spoken spend/spent stand/stood
        steal/stole/stolen swim/swam take/took/taken teach/taught tell/told think/thought
        throw/threw/thrown understand/understood wake/woke wear/wore/worn win/won
        write/wrote/written child/children foot/feet man/men mouse/mice person/people tooth/teeth
        woman/women
        """
    )
    for form in forms.split("/")[1:]
}

_PARTICLES = _words(
    """
    이 가 은 는 을 를 의 에 도 만 와 과 로 랑 들 으로 이랑 하고 에서 에게 한테 께서 부터 까지 보다
    처럼 마다 에는 에도 에서는 에서도 으로는 로는 에게는 들이 들은 들을 들의 이나 이란 라고 이라고
    """
)
_KOREAN_ENDINGS = _PARTICLES | _words(
    """
    다 요 야 어 지 죠 니 까 던 이다 이야 예요 에요 이에요 입니다 입니까 인가요 인가 인지 일까 이지
    였지 였어 였나 였죠 였나요 였더라 이었지 이었어 이었나요 이었더라 어요 아요 나요 까요 세요 더라
    습니다 습니까 는데 는지 다고 한 할 해 한다 하다 하는 하면 하기 해서 해요 해줘 해주세요 하세요
    합니다 하나요 할까 했다 했어 했지 했던 했나 했어요 했나요 했는데 했는지 했더라 했습니다
    된 된다 되는 돼 됐어 됐다 됩니다 되나요 됐나요 되었습니다
    """
)

# Particles are here for when they stand alone, as after a number.
_KOREAN_STOP_WORDS = _PARTICLES | _words(
    """
    나 내 저 제 너 네 우리 저희 그 그거 그것 이거 이것 저거 거 것 게 수 좀 더 또 및 잘 안 때 혹시
    그리고 그런데 근데 그럼 그래서 다시 뭐 뭔 뭘 무엇 무슨 어떤 어느 어디 언제 누구 누가 왜 어떻게
    얼마 얼마나 몇 있 없 했 해 하 줘 주세요 알려줘 알려 알려주 알려주세요 입니다 인가요 이야 예요
    """
)
