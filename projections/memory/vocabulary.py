"""What search knows of English and Korean: small words, endings and irregular forms."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


STOP_WORDS = _words(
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
BASE_FORMS = {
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
KOREAN_ENDINGS = _PARTICLES | _words(
    """
    다 요 야 어 지 죠 니 까 던 이다 이야 예요 에요 이에요 입니다 입니까 인가요 인가 인지 일까 이지
    였지 였어 였나 였죠 였나요 였더라 이었지 이었어 이었나요 이었더라 어요 아요 나요 까요 세요 더라
    습니다 습니까 는데 는지 다고 한 할 해 한다 하다 하는 하면 하기 해서 해요 해줘 해주세요 하세요
    합니다 하나요 할까 했다 했어 했지 했던 했나 했어요 했나요 했는데 했는지 했더라 했습니다
    된 된다 되는 돼 됐어 됐다 됩니다 되나요 됐나요 되었습니다
    """
)

# Particles are here for when they stand alone, as after a number.
KOREAN_STOP_WORDS = _PARTICLES | _words(
    """
    나 내 저 제 너 네 우리 저희 그 그거 그것 이거 이것 저거 거 것 게 수 좀 더 또 및 잘 안 때 혹시
    그리고 그런데 근데 그럼 그래서 다시 뭐 뭔 뭘 무엇 무슨 어떤 어느 어디 언제 누구 누가 왜 어떻게
    얼마 얼마나 몇 있 없 했 해 하 줘 주세요 알려줘 알려 알려주 알려주세요 입니다 인가요 이야 예요
    """
)
