"""Where the API keys, tokens, passwords and private keys in a text are.

A secret is known by its shape (a vendor's prefix, a PEM block, a URL's password) or by a label
before it. Randomness alone is no sign: commit hashes and ids are just as random.

Every pattern is bounded or possessive, so the time is linear whatever the text, and runs only
after one search for all their plain words, the hints, has found a reason to.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

API_KEY, TOKEN, PASSWORD, PRIVATE_KEY = "API key", "token", "password", "private key"


class Span(NamedTuple):
    start: int
    end: int
    kind: str


def may_hold_secret(body: bytes) -> bool:
    """False if this JSON surely holds no secret. Every append asks, so it must be quick."""
    found = _find_words(body.lower(), True)
    # A decoy is found twice: as itself, and as the hint inside it.
    return bool(found) and len(found) > 2 * sum([word < len(_DECOYS) for word, _, _ in found])


def spans(text: str) -> list[Span]:
    """The secrets in `text`, by their start. They may overlap."""
    if not (words := _find_words(text.encode(errors="replace").lower(), True)):
        return []
    hinted = {_WORDS[word] for word, _, _ in words}
    lowered = text.replace("İ", "I").lower()  # the one letter whose lower case is longer
    found = [
        Span(*match.span("secret"), kind)
        for kind, hints, pattern in _SHAPES
        if not hinted.isdisjoint(hints)
        for match in pattern().finditer(text)
        if _fits_its_shape(kind, match["secret"])
    ]
    for kind, hints, pattern in _PREFIXED:
        if places := _places(hinted.intersection(hints), lowered):
            found += _begun_at(places, text, kind, pattern())
    found += _labelled(text, _places(hinted.intersection(_LABEL_HINTS), lowered))
    return sorted(span for span in found if not _in_base64(text, span.start))


def is_secret_field(name: str, value: str) -> bool:
    """Whether `value`, held under a key such as "password", is a secret."""
    label = _FIELD().search(name[-60:])
    return label is not None and _is_secret(label, value, delimited=True)


def _lazy(pattern: str, flags: int = 0) -> Callable[[], re.Pattern[str]]:
    """Compiling them all would take longer than opening a log."""
    return cache(lambda: re.compile(pattern, flags))


def _forms(words: str) -> list[str]:
    """These words, also as `json.dumps` escapes them."""
    return sorted({form for word in words.split() for form in (word, json.dumps(word)[1:-1])})


def _either(words: str) -> str:
    return f"(?:{'|'.join(map(re.escape, _forms(words)))})"


# Inside JSON text, the letter of an escape may stand right before a word.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=\\u[0-9a-f]{4}))"
_PLAIN_WORD = (
    r"(?!(?:the|and|not|for|too|very|with|from|over|only|every|that|than|must|has|have|needs?"
    r"|should|least|long|[a-z]{3,9}(?:ed|ing|ly))\b)[a-z]{3,12}"
)
_NEWLINE = r"(?:\s|\\{1,2}[nr])"


def _prefixed(kind: str, prefixes: str) -> tuple[str, list[str], Callable[[], re.Pattern[str]]]:
    body = r"[\w-]{8,}+(?:\.[\w-]{6,}+)*+"
    pattern = _lazy(rf"{_START}(?P<secret>{_either(prefixes)}{body})", re.ASCII)
    return kind, prefixes.lower().split(), pattern


_PREFIXED = [
    _prefixed(
        API_KEY,
        "sk- sk_ rk_live_ rk_test_ whsec_ AIza GOCSPX- gsk_ xai- pplx- r8_ nvapi- tvly- lsv2_ "
        "pcsk_ SG. lin_api_ sb_secret_",
    ),
    _prefixed(
        TOKEN,
        "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xoxb- xoxp- xoxa- xoxr- xoxs- xapp- hf_ npm_ "
        "pypi-Ag ya29. dop_v1_ dckr_pat_ shpat_ ntn_ hvs. ATATT",
    ),
]
_SHAPES = [
    (kind, hints.split("|"), _lazy(pattern, re.ASCII))
    for kind, hints, pattern in [
        (API_KEY, "akia|asia", rf"{_START}(?P<secret>A[KS]IA[A-Z0-9]{{16}})\b"),
        (TOKEN, "eyj", rf"{_START}(?<![_-])(?P<secret>eyJ[\w-]{{8,}}+\.[\w-]++\.[\w-]*+)"),
        (TOKEN, ":aa", r"(?<!\d)(?P<secret>\d{8,10}:AA[\w-]{30,}+)"),
        (TOKEN, "hooks", r"(?:slack\.com/services|/api/webhooks)/(?P<secret>[\w/-]{20,}+)"),
        (
            TOKEN,
            "sig=|signature=",
            # A signed link opens its file for whoever has it.
            r"(?:[?&]|&amp;|\\u0026)(?i:sig|(?:x-[a-z]{2,4}-)?signature)="
            r"(?P<secret>[\w%+/~=-]{16,}+)",
        ),
        (TOKEN, "bearer", r"(?i:bearer) {1,3}(?P<secret>[\w.~+/=-]{12,}+)"),
        (
            TOKEN,
            "authorization",
            r"(?i:authorization\W{1,6}basic) (?P<secret>[A-Za-z0-9+/=]{8,}+)",
        ),
        (PASSWORD, "://", r"://[^\s:/@\"]{0,99}+:(?P<secret>[^\s/\"]{1,200})@[\w\[]"),
        (API_KEY, "_key=|_key =", r"[A-Z]_KEY ?= ?['\"]?(?P<secret>[\w+/=-]{16,}+)"),
        (API_KEY, " key is ", r"(?i:\b(?:my|our|the) key is )(?P<secret>[A-Za-z0-9]{20,}+)"),
        (
            PASSWORD,
            "passw|passp",
            r"(?i:pass(?:word|phrase)(?: is|:) )"
            rf"(?P<secret>(?:{_PLAIN_WORD} ){{3,7}}{_PLAIN_WORD})(?![ \w-])",
        ),
        (
            PASSWORD,
            "password",
            r"(?<![^\s\"'])(?P<secret>(?=[^\s\d]{1,40}\d)[!#-&(-\[^-~]{6,64}+)['\"]?"
            r" (?:is|as) (?:my|our|the)(?: \w{1,20})? password(?![ -]?\w)",
        ),
        (PASSWORD, "curl", r" (?:-u|--user) ['\"]?[\w.@-]{1,99}+:(?P<secret>[^\s'\"\\]++)"),
        (PRIVATE_KEY, "age-secret-key-", r"(?P<secret>AGE-SECRET-KEY-1[A-Z0-9]{20,}+)"),
        (
            PRIVATE_KEY,
            "-----begin",
            # A key that was cut off has no END line: then its base64 lines are taken.
            r"(?P<secret>-----BEGIN[A-Z0-9 ]{0,30} PRIVATE KEY(?: BLOCK)?-----"
            r"(?:(?:[^\"-]|-(?!----))*+-----END[A-Z0-9 ]{1,50}-----"
            rf"|(?:{_NEWLINE}*+(?:[A-Za-z0-9+/=]{{8,}}+|[\w-]{{1,20}}: [\w,-]++))*+))",
        ),
    ]
]

_KOREAN_PASSWORDS = "비밀번호 비번 패스워드 암호"
_KOREAN_TOKENS = "토큰 시크릿"
_LABEL_HINTS = _forms(
    "pass pw pin key token secret credential authorization "
    f"{_KOREAN_PASSWORDS} {_KOREAN_TOKENS} 비밀 키"
)
_HINTS = set(chain(_LABEL_HINTS, *(hints for _, hints, _ in _PREFIXED + _SHAPES)))
# Common in events, and never the sign of a secret, although each has one hint in it.
_DECOYS = ['tokens":', '"idempotency_key":', "ping", "passe"]
# In a stored body, the backslashes of a hint are doubled.
_WORDS = [*_DECOYS, *_HINTS | {hint.replace("\\", "\\\\") for hint in _HINTS}]
_find_words = BytesAhoCorasick(
    [word.encode() for word in _WORDS], implementation=Implementation.DFA
).find_matches_as_indexes
_LONGEST_LABEL = 30
_LABEL = (
    rf"(?:(?P<password>pass(?:word|wd|phrase|code)|(?<![a-z])(?:pwd?|pin(?: code| number)?)"
    rf"|(?<=_)pass|(?<![a-z])pass(?=: ?[a-z]{{1,20}}\d)|비밀 번호|{_either(_KOREAN_PASSWORDS)})"
    r"|(?P<key>(?:api|access|secret|private|auth|signing|encryption|license|master|account"
    rf"|subscription|{_either('인증 비밀 액세스 엑세스 시크릿 개인 서비스')})"
    rf"[ _-]?(?:key|{_either('키')}))"
    # A token that only says where the next page starts is no secret, and the agent needs it.
    r"|(?<!page)(?<!page.)(?<!next)(?<!next.)(?<!continuation)(?<!continuation.)"
    rf"(?:token|secret|credentials?|authorization|{_either(_KOREAN_TOKENS)}))"
)
_LABEL_ALONE = _lazy(_LABEL, re.IGNORECASE)
_FIELD = _lazy(rf"{_LABEL}(?:[_-]?(?:confirm|confirmation|value|\d))?$", re.IGNORECASE)
_LABELLED = _lazy(
    rf"{_LABEL}(?:[_-](?:confirmation|confirm|value))?(?![a-z0-9_])(?:"
    r"(?P<assigned>(?:\\{0,3}\",\s{0,20}\\{0,3}\"value)?"
    r"(?:\\{0,3}[\"']|[`*\]]{1,2})?[ \t]{0,20}(?:=>|:=|==|->|[=:：])(?:\*\* )?"
    r"(?:\s{0,9}\[\s{0,20}(?=[\d\"']))?"
    r"|>(?=[^<]{1,200}</))"
    r"|(?P<said>(?: (?:for|of|to|on|at|in)(?: [^\s:=]{1,40}){1,5}?)?"
    r"(?: (?:we|i) use)?(?::|'s| =| -|[,.] it(?:'s| is)|"
    r"(?: is| was| has been| will be)?(?: now| still)?(?: (?:re)?set| changed)? to"
    r"| (?:is|was|will be)(?: now| still| just)?:?)(?=\s)"
    rf"|(?: ?{_either('값')})?{_either('는 은 가 이 를 을 도')}(?::| 바로| 이제)?)"
    r"|(?= ))(?:[ \t]{0,20}\r?\n(?=[ \t]{0,20}\S{1,200}+(?:\n|$)))?[ \t]{0,20}",
    re.IGNORECASE,
)
_VALUE = _lazy(
    r"(?P<quote>\\{0,3}[\"'`]|[“‘])(?P<quoted>(?:\\.|[^\n\\]){0,200}?)(?:(?P=quote)|[”’])"
    r"|[\"'`]?(?P<bare>(?:(?!\\[nrtu\"]|&\w{1,30}=|;\w{1,30}=|</)[!#-&(-_a-~]"
    # Accented, Greek and Cyrillic letters, also as JSON escapes them.
    r"|[\u00c0-\u04ff]|\\u0(?:0[c-f]|[1-4][0-9a-f])[0-9a-f]"
    # Hangul at the end is the sentence going on.
    r"|[가-힣ㄱ-ㅣ]{1,9}+(?=\d|[!@#$%^&*][@#$%^&*]))++)"
)
_LONGEST_JUDGED = 200

# What stands where a secret would: a variable, a template, a path, code, or a mask.
_STAND_IN = _lazy(
    r"\$\{.*|\$\(.*|\$[A-Z_]+|%\(?\w+[%)]s?|[<{\[].*[>}\]]|[{\[(].?|\{\{.*|\[REDACTED.*|[*xX•.#_=-]+"
    r"|[A-Z]+(?:_[A-Z]+)+|(?:~|\.{0,2})/[a-z._-]+(?:/.*)?|\.env\S*|(?:https?|op)://.*"
    r"|[a-z_.]+[(\[](?:[a-z_.]*[)\]]*|[A-Z_]+[)\]])|(?:self|os|process|settings|config|args)\..*"
    r"|(?i:your[ _-].*|null|none|nil|true|false|undefined|str|string|n/a|redacted)"
)
# What people say about a password, as opposed to the password.
_DESCRIPTION = _lazy(
    r"(?i:[a-z-]{2,}(?:ed|ing|ly|[ai]ble|ive|less)|\d{1,3}\+?-(?:[a-z-]+|\d{1,3})|[a-z]+(?:n't|-[a-z]+)"
    r"|not|never|always|also|only|too|very|the|that|this|what|same|different|wrong|right|correct"
    r"|incorrect|valid|invalid|weak|strong|long|short|safe|unsafe|secure|insecure|secret|private"
    r"|public|confidential|empty|blank|optional|mandatory|necessary|unknown|known|hidden|shown"
    r"|kept|sent|set|reset|lost|forgotten|stolen|given|written|fine|good|bad|okay|new|old|here"
    r"|there|below|above|unique|random|temporary|important|case|yes|log|login|access|continue"
    r"|(?:any|some|every)(?:one|body|thing|where)|others|users?|them|oauth2?"
    r"|1password|bitwarden|lastpass|keepass|vault|bcrypt|scrypt|argon2(?:id)?|pbkdf2|sha-?\d+)"
)
_CLAUSE_END = _lazy(
    r"[ \t]{0,9}(?:$|[^\w\s]|\n)| (?:and|but|so|for|on|now|please|if|btw)\b"
    r"| ?(?:입니|이다|이야|이에|이고|이니|이라|예요|에요|야|임|다)"
    r"| ?(?:으로|로) ?(?:바[꾸꿨꿔]|변경|설정)"
)
# `password=mypassword` may well be a password, so the name must end in a word of its own.
_PASSWORD_NAME = _lazy(r"(?:[a-z]*[_.])*(?:password|passwd|passphrase|pwd)")
_KEY_NAME = _lazy(
    r"(?:[a-z]*[_.])*(?:(?:api)?key|token|secret|[a-z]+(?:[A-Z][a-z]+)*(?:Key|Token))"
)
_BASE64 = _lazy(r"(?=.*[A-Z][a-z][A-Z])(?=.*\d)[\w+/-]+=?", re.ASCII)
_KOREAN_UNIT = _lazy(r"[년월일자개번회원에]|글자")


def _in_base64(text: str, start: int) -> bool:
    """An image or a signature that is long enough has every short prefix in it somewhere."""
    return start >= 80 and _BASE64().fullmatch(text, start - 80, start) is not None


def _fits_its_shape(kind: str, secret: str) -> bool:
    if kind == PRIVATE_KEY:
        return True
    if kind == PASSWORD:
        return not _STAND_IN().fullmatch(secret)
    return _looks_random(secret)


def _places(hints: set[str], lowered: str) -> list[int]:
    return sorted(at.start() for hint in hints for at in re.finditer(re.escape(hint), lowered))


def _begun_at(places: list[int], text: str, kind: str, pattern: re.Pattern[str]) -> Iterator[Span]:
    """Trying a vendor's prefix only where it stands is far quicker than searching for it."""
    done = 0
    for place in places:
        if place >= done and (match := pattern.match(text, place)):
            done = match.end()
            if _looks_random(match["secret"]):
                yield Span(place, done, kind)


def _labelled(text: str, hints: list[int]) -> Iterator[Span]:
    position = 0
    for hint in hints:
        if hint < position:
            continue
        nearby = max(position, hint - _LONGEST_LABEL), hint + _LONGEST_LABEL
        name = _LABEL_ALONE().search(text, *nearby)
        if name is None:
            continue
        position = name.end()
        label = _LABELLED().match(text, name.start())
        if label is None:
            continue
        value = _VALUE().match(text, label.end())
        if value is None:
            joint = label["assigned"] or label["said"]
            if label["password"] and joint:
                assigned = not "가" <= joint[-1] <= "힣"
                if word := _hangul_password(text, label.end(), assigned):
                    yield Span(*word, PASSWORD)
            continue
        quoted = value["quoted"] is not None
        start = value.start("quoted" if quoted else "bare")
        secret = value["quoted"] if quoted else value["bare"].rstrip(".,;:?)]}")
        end = start + len(secret)
        too_long = value.end() - start > _LONGEST_JUDGED + 10
        if too_long or _follows(label, secret, quoted, text[end : end + 20]):
            yield Span(start, end, _kind(label))
            position = value.end()


def _follows(label: re.Match[str], value: str, quoted: bool, rest: str) -> bool:
    """Whether what follows a label in running text is its secret."""
    if not quoted and _KOREAN_UNIT().match(rest):
        return False
    if not quoted and label["assigned"] and _is_variable(label, value):
        return False
    if label["assigned"] is None and label["said"] is None:
        # Nothing joins the two, as in "password hunter2" and in "password policy".
        if label["password"] and not re.search(r"\d", value):
            return quoted and bool(value) and " " not in value and _is_secret(label, value, False)
        return _is_secret(label, value, delimited=False)
    if quoted or (label["assigned"] or "").endswith(("=", ">")):
        return _is_secret(label, value, delimited=True)
    plain_word = value.rstrip("!").isalpha() and value[1:].islower()
    return _is_secret(label, value, False) and not (plain_word and not _CLAUSE_END().match(rest))


def _is_variable(label: re.Match[str], value: str) -> bool:
    """Whether code passes a secret on by its name, as in `api_key=api_key` or `key=cfg.api_key`."""
    name = _PASSWORD_NAME() if label["password"] else _KEY_NAME()
    return name.fullmatch(value[:_LONGEST_JUDGED]) is not None


def _is_secret(label: re.Match[str], value: str, delimited: bool) -> bool:
    """`delimited`: the value is plainly a value, and not the next word of a sentence."""
    if not value.strip() or _STAND_IN().fullmatch(value[:_LONGEST_JUDGED]):
        return False
    if not label["password"]:
        named_a_key = delimited and label["key"] is not None and len(value) >= 6
        return named_a_key or _looks_random(value)
    if label["password"].lower().startswith("pin"):
        return value.isdigit() and 4 <= len(value) <= 8
    return delimited or (len(value) >= 4 and not _DESCRIPTION().fullmatch(value.rstrip("!")))


def _looks_random(value: str) -> bool:
    """Rules out `base64-encoded`, `sk-learn-compatible-models` and `hf_hub_download_url`."""
    word = value.rpartition(" ")[2] if value[:7].lower().startswith(("bearer", "basic")) else value
    if " " in word or not re.search("[a-zA-Z]", word):
        return False
    runs = re.findall("[a-zA-Z0-9]{8,}", word)
    return (
        any(len(run) >= 16 or not run.isalpha() for run in runs)
        or (len(word) >= 16 and len(re.findall(r"\d", word)) > 3)
        or len(re.findall("[a-z][A-Z]", word)) > 3
    )


def _kind(label: re.Match[str]) -> str:
    return PASSWORD if label["password"] else API_KEY if label["key"] else TOKEN


_HANGUL_END = r"(?=[ \t]{0,9}(?:$|[^\w\s]|\n))"
# "It is X" and "changed it to X". After a verb's stem, 야 means "must".
_HANGUL_STATED = _lazy(
    r"(?P<word>[가-힣]{2,20}?)(?: ?(?:입니다|이에요|예요|이야|이다|이고|이니까)(?![가-힣])"
    rf"|(?<![해어아여꿔돼워쳐켜거])야{_HANGUL_END}|으?로 ?(?:바꿨|바꿔|(?:변경|설정) ?[했해]))"
)
_HANGUL_ALONE = _lazy(rf"(?P<word>[가-힣]{{2,20}}+)(?:{_HANGUL_END}|(?= (?:and|but)\b))")
# What people say or ask about a password, as opposed to the password.
_HANGUL_DESCRIPTION = _lazy(
    "(?:필수|선택|비밀|기밀|보안|개인정보|비공개|문자|숫자|영문|대소문자|특수문자|해시|암호|평문"
    "|동일|불일치|일치|오류|만료|초기|기본|임시|변경|입력|설정|미설정|미입력|확인|필요|불필요"
    "|그대로|무작위|랜덤|자동|정기|주기|무엇|뭐|뭔|어디|어떤|아니|생년월일|전화번호).*"
    "|.*(?:니다|니까|세요|나요|시오|[없있않같]음|틀림|[됨함것적]|자리|글자)"
)


def _hangul_password(text: str, start: int, assigned: bool) -> tuple[int, int] | None:
    """A password that is all Hangul, if one begins at `start`. `assigned`: a colon precedes it."""
    found = _HANGUL_STATED().match(text, start) or (
        _HANGUL_ALONE().match(text, start) if assigned else None
    )
    return (
        found.span("word") if found and not _HANGUL_DESCRIPTION().fullmatch(found["word"]) else None
    )
