"""Which of a user's sentences lay down a rule that holds from then on."""

import re

# An order begins its clause: "never push", but not "I never got it" or "I don't know".
_ORDER = r"(?:^\W*|[,;:)–—-] ?\W*|\b(?:and|but|please|just|so|also|you|to|should|must) )"
_RULE = re.compile(
    rf"{_ORDER}(?:never(?! ?mind)|always|avoid|only ever|(?:do not|don['’]?t)"
    r"(?! (?:worry|mind|know|have|need|think|see|you|remember)\b))[*,]* "
    r"|\b(?:from now on|from here on|going forward|in (?:the )?future,|at all times|henceforth"
    r"|under no circumstances|no matter what|whatever happens|(?:whenever|every time) you"
    r"|must(?: not|n['’]t)|not allowed to)\b"
    r"|항상|언제나|절대|반드시|무조건|매번|앞으로[는도 ]|이제부터|지금부터|금지|면 안 ?[돼됩된]"
    r"|(?<!걱정하)지 ?(?:마(?:[라요]|세요|십시오)?(?![가-힣])|말[아고것 ])"
    r"|永远|始终|总是|千万|从现在|以后都|不要|禁止|常に|必ず|絶対|今後|これからは|ないで"
)


def is_standing_rule(sentence: str) -> bool:
    return not sentence.endswith("?") and bool(_RULE.search(sentence.lower()))
