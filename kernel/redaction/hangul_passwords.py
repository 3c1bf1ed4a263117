"""Telling a password that is all Hangul from the next word of a Korean sentence."""

import re

_CLAUSE_END = r"(?=[ \t]{0,9}(?:$|[^\w\s]|\n))"
# "It is X" and "changed it to X". After a verb's stem, 야 means "must".
_STATED = re.compile(
    r"(?P<word>[가-힣]{2,20}?)(?: ?(?:입니다|이에요|예요|이야|이다|이고|이니까)(?![가-힣])"
    rf"|(?<![해어아여꿔돼워쳐켜거])야{_CLAUSE_END}|으?로 ?(?:바꿨|바꿔|(?:변경|설정) ?[했해]))"
)
_ALONE = re.compile(rf"(?P<word>[가-힣]{{2,20}}+)(?:{_CLAUSE_END}|(?= (?:and|but)\b))")
# What people say or ask about a password, as opposed to the password.
_DESCRIPTION = re.compile(
    "(?:필수|선택|비밀|기밀|보안|개인정보|비공개|문자|숫자|영문|대소문자|특수문자|해시|암호|평문"
    "|동일|불일치|일치|오류|만료|초기|기본|임시|변경|입력|설정|미설정|미입력|확인|필요|불필요"
    "|그대로|무작위|랜덤|자동|정기|주기|무엇|뭐|뭔|어디|어떤|아니|생년월일|전화번호).*"
    "|.*(?:니다|니까|세요|나요|시오|[없있않같]음|틀림|[됨함것적]|자리|글자)"
)


def hangul_password(text: str, start: int, assigned: bool) -> tuple[int, int] | None:
    """Where it is, if one begins at `start`. `assigned`: a colon or the like is before it."""
    found = _STATED.match(text, start) or (_ALONE.match(text, start) if assigned else None)
    return found.span("word") if found and not _DESCRIPTION.fullmatch(found["word"]) else None
