import base64
import json
import random

import pytest

import kernel
import projections
from kernel.events import Receipt
from kernel.redaction.masking import find_secret, mask
from kernel.redaction.secrets import may_hold_secret
from kernel.store.codec import dump

# Built from parts, so that no secret scanner takes this file for a leak.
BODY = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6"
PEM = "-----BEGIN RSA PRIVATE" + " KEY-----"

SECRETS = [
    ("token", "https://a.blob.core.windows.net/a.pdf?sp=r&sig={}&se=2027", f"{BODY}%3D"),
    ("token", "https://s3.amazonaws.com/a?X-Amz-Expires=60&X-Amz-Signature={}", "5d67" * 16),
    ("token", "https://storage.googleapis.com/a?a=1&amp;X-Goog-Signature={}", "0af3" * 32),
    ("token", "https://d1.cloudfront.net/a?Expires=1&Signature={}&Key-Pair-Id=K2", f"{BODY}~__"),
    ("password", "password={}", "mypassword"),
    ("API key", "use {} for tests", f"sk-proj-{BODY}"),
    ("API key", "키는 {}입니다", f"sk-ant-api03-{BODY}"),
    ("API key", "{}", "AKIA" + "IOSFODNN7EXAMPLE"),
    ("API key", "https://maps.example/?key={}&q=seoul", f"AIza{BODY}"),
    ("API key", "STRIPE={}", f"sk_live_{BODY}"),
    ("API key", "export ACME_API_KEY={}", "0123456789abcdef0123456789abcdef"),
    ("API key", "AWS_SECRET_ACCESS_KEY = {}", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
    ("API key", "Our API key for the weather service is {}.", BODY),
    ("API key", "x-api-key: {}", BODY),
    ("API key", "API 키는 {} 이다", BODY),
    ("API key", '{{"apiKey": "{}"}}', "abcdefgh"),
    ("token", "push with {}", f"ghp_{BODY}"),
    ("token", "line one\\n{}", f"xoxb-1234-{BODY}"),
    ("token", "{}", f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{BODY}"),
    ("token", "Authorization: Bearer {}", BODY),
    ("token", "Authorization: Basic {}", "dXNlcjpodW50ZXIy"),
    ("token", "GET /a?access_token={}&page=2", BODY),
    ("token", "the deploy token is {}", "9fceb02d0ae598e95dc970b74767f19372d61af8"),
    ("token", "client_secret: {}", BODY),
    ("token", "토큰: {}", BODY),
    ("token", "https://hooks.slack.com/services/{}", f"T000/B000/{BODY}"),
    ("password", "my password is {}", "hunter2"),
    ("password", "My password is {}.", "swordfish"),
    ("password", "my password is {} and my name is Kim", "swordfish"),
    ("password", "The password for the staging database is {}", "Tr0ub4dor&3"),
    ("password", "I changed my password to {} yesterday", "n3w-pass!"),
    ("password", "log in with password {}", "hunter2"),
    ("password", "Password: {}", "letmein"),
    ("password", "**Password:** {}", "letmein"),
    ("password", "Password:\n{}\nThanks", "letmein"),
    ("password", "DB_PASSWORD={}", "postgres"),
    ("password", "DB_PASS={}", "secret"),
    ("password", "Server=db;Pwd={};Database=x", "abc"),
    ("password", "mysql --password={} -h db", "p@ssw0rd"),
    ("password", "the passphrase is '{}'", "correct horse battery staple"),
    ("password", '{{"password": "{}", "user": "kim"}}', 'a \\" b'),
    ("password", '"{{\\"password\\": \\"{}\\"}}"', "swordfish"),
    ("password", '[{{"name": "DB_PASSWORD", "value": "{}"}}]', "swordfish"),
    ("password", "<password>{}</password>", "swordfish"),
    ("password", "postgresql://app:{}@db.example/app", "s3cr@t"),
    ("password", "curl -u kim:{} https://api.example", "swordfish"),
    ("password", "My password is {}.", "correct horse battery staple"),
    ("password", "{} is my wifi password", "hunter2"),
    ("password", "Remember my password, it's {}", "hunter2"),
    ("password", "The DB password we use is {}", "hunter2"),
    ("password", "user: admin, pass: {}", "hunter2"),
    ("password", "Password - {}", "hunter2"),
    ("password", 'if password == "{}":', "password"),
    ("API key", "OPENAI_KEY={}", BODY),
    ("API key", "the key is {}", BODY),
    ("API key", "{}", "sk-1234567890"),
    ("password", "my PIN is {}", "4821"),
    ("password", "비밀번호는 {}입니다", "hunter2"),
    ("password", "내 비번은 {}야", "1234"),
    ("password", "비밀번호는 {}입니다", "swordfish"),
    ("password", "DB 패스워드: {}", "qwer1234!"),
    ("password", "비밀번호를 {}로 바꿨어", "abcd1234"),
    ("password", "와이파이 암호 {}", "cafe2024"),
    ("password", "비밀번호는 {}이야", "사랑해123"),
    ("password", "비밀번호는 {}입니다", "사랑해"),
    ("password", "내 비번은 {}이야", "무궁화꽃"),
    ("password", "와이파이 암호는 {}야.", "우리집강아지"),
    ("password", "비밀번호를 {}로 바꿨어", "열려라참깨"),
    ("password", "비밀번호: {}", "우리집강아지"),
    ("password", "DB_PASSWORD={}", "열려라참깨"),
    ("password", "my password is {}.", "사랑해요"),
    ("password", "비밀번호는 {}입니다", "abc사랑해1"),
    ("password", "비밀번호는 {}입니다", "사랑해!@#"),
    ("password", "비밀번호는 {}", "ㅁㄴㅇㄹ1234"),
    ("password", "password={}", "pässwörd123"),
    ("password", '"password={}"', json.dumps("pässwörd123")[1:-1]),
    ("password", "DB_PASSWORD={}", "пароль123"),
    ("password", json.dumps("비밀번호는 {}입니다"), "hunter2"),
    ("private key", "key:\n{}\ndone", f"{PEM}\n{BODY}\nab==\n{PEM.replace('BEGIN', 'END')}"),
    ("private key", "cut off: {} ...", f"{PEM}\n{BODY}\n{BODY}"),
]

HARMLESS = [
    "The password policy needs 12 characters",
    "Fixed in 9fceb02d0ae598e95dc970b74767f19372d61af8",
    "Order 550e8400-e29b-41d4-a716-446655440000 was refunded",
    "The password is stored in the vault.",
    "A password is required.",
    "The password is case-sensitive",
    "Her password was wrong, so she reset it",
    "The password is at least 12 characters",
    "The password is in 1Password",
    "Password: must have a digit",
    "Use your password to log in",
    "password = os.environ['DB_PASSWORD']",
    "password=${DB_PASSWORD}",
    "postgresql://app:<password>@db/app",
    "def login(password: str): ...",
    '{"password": null, "max_tokens": 100000, "token": "the"}',
    f'{{"next_page_token": "{BODY}", "idempotency_key": "{BODY}"}}',
    "The API key is in the OPENAI_API_KEY variable",
    "The API key is OPENAI_API_KEY",
    "api_key='your-api-key'",
    "The token limit is 128000",
    "Tokens are counted with o200k_base",
    "The secret is patience",
    "We use sk-learn-compatible-estimators and hf_hub_download_url",
    "task-1234567890123456 is done",
    "pwd: /home/kim/project",
    "http://localhost:8080/users/kim@example.com",
    "-----BEGIN PUBLIC KEY-----",
    "Never send the password to anyone.",
    "The password is 8-64 characters",
    "Password: must have twelve characters",
    "The token is base64-encoded",
    "Argon2 is the password hash",
    "Pin numpy to 1.26.4",
    "return Client(api_key=api_key, timeout=5)",
    "connect(user=user, password=password)",
    "connect(password=db.password, secret_key=key)",
    "new Client({ apiKey: openaiApiKey })",
    "self.api_key = api_key",
    "https://example.com/forum?sig=short&signature=off",
    "비밀번호는 12자 이상이어야 한다",
    "비밀번호는 1Password에 저장한다",
    "비밀번호는 bcrypt로 해시한다",
    "비밀번호는 2024년에 바꿨다",
    "비밀번호는 필수입니다",
    "비밀번호는 필수 항목입니다",
    "비밀번호는 비밀이야",
    "비밀번호가 뭐예요?",
    "비밀번호가 틀렸습니다",
    "비밀번호는 바꿔야 해",
    "비밀번호는 금고에 보관한다",
    "비밀번호는 여덟자리입니다",
    "비밀번호는 최소8자",
    "비밀번호를 정기적으로 바꿔 주세요",
    "비밀번호를 잊었어요",
    "비밀번호: 없음",
    "잘못된 비밀번호: 다시 시도하세요",
    "암호화는 AES256을 쓴다",
    "토큰은 100000개까지 쓴다",
]


@pytest.mark.parametrize(("kind", "template", "secret"), SECRETS)
def test_a_secret_is_found_and_only_it_is_masked(kind, template, secret):
    text = template.format(secret)
    assert find_secret(text) == kind
    assert mask(text) == template.format("[REDACTED]")
    assert find_secret(mask(text)) is None
    assert may_hold_secret(dump(text))


@pytest.mark.parametrize("text", HARMLESS)
def test_talk_about_secrets_and_ids_are_left_alone(text):
    assert find_secret(text) is None
    assert mask(text) == text


def test_the_names_of_our_own_fields_do_not_start_a_search():
    receipt = Receipt(1, tokens=9)
    for event in kernel.ToolStarted(1, "5d67"), kernel.Reply("Shipping.", receipt=receipt):
        assert not may_hold_secret(dump(event))


def test_a_secret_of_any_length_is_masked_whole():
    assert mask(f"token={BODY * 500} ok") == "token=[REDACTED] ok"
    assert mask(f'"password": "{BODY * 500}"') == '"password": "[REDACTED]"'


def test_masked_json_is_still_json():
    chance = random.Random(7)
    texts = [template.format(secret) for _, template, secret in SECRETS] + HARMLESS
    keys = ["password", "token", "api_key", "note", "비밀번호"]
    for _ in range(500):
        values = [*chance.sample(texts, 3), 123456, None, {"pin": 4821}, ["a"], ""]
        value = {key: chance.choice(values) for key in chance.sample(keys, 3)}
        masked = mask(json.dumps(value, ensure_ascii=chance.random() < 0.5))
        assert json.loads(masked).keys() == value.keys(), masked


def test_a_chance_prefix_inside_base64_is_no_secret():
    blob = base64.b64encode(random.Random(1).randbytes(90)).decode() + f"-hf_{BODY}+AIza{BODY}3pw=="
    assert mask(blob) == blob


def test_no_secret_reaches_the_disk_and_signatures_and_media_stay(path):
    key, signature = f"sk-{BODY}", f"sk-{BODY[::-1]}"
    image = {"type": "base64", "media_type": "image/png", "data": f"AIza{BODY[::-1]}"}
    login = {"account": {"password": "swordfish", "pin": 48219}, "user": "kim"}
    blocks = [
        {"type": "thinking", "thinking": "Log in.", "signature": signature},
        {"type": "mcp_tool_use", "id": "m", "name": "a", "server_name": "s", "input": login},
        {"type": "text", "text": f"Using {key}."},
        {"type": "tool_use", "id": "t", "name": "log_in", "input": login},
    ]
    asked = [{"type": "text", "text": f"키는 {key}야"}, {"type": "image", "source": image}]
    with kernel.open(path, redact=True) as log:
        chat = log.session()
        chat.record({"role": "user", "content": asked}, format="anthropic")
        _, call = chat.record({"role": "assistant", "content": blocks}, format="anthropic")
        (result,) = chat.run_tools({"log_in": lambda account, user: [account]})
        chat.append(kernel.Custom("config", {"비밀번호": ["swordfish"], key: 1}))
        chat.append(kernel.UserTurn("again", tags={"password": "swordfish"}))
        form = [{"name": "password", "value": "swordfish"}, {"password": {"value": "swordfish"}}]
        chat.append(kernel.Custom("form", form))
        chat.append(kernel.Failure(f"bad key {key}", traceback=f"connect({key!r})"))
        request = json.dumps(projections.history(chat).to("anthropic"))
    stored = b"".join(file.read_bytes() for file in path.parent.iterdir())
    assert not any(secret.encode() in stored for secret in (key, "swordfish", "48219"))
    assert call.event.masked and call.event.arguments["user"] == "kim"
    assert result.event.output == [{"password": "[REDACTED]", "pin": "[REDACTED]"}]
    assert signature in request and image["data"] in request


@pytest.mark.parametrize(
    "arguments",
    [
        '{ "password" :"swordfish" }',
        '{"password": "swordfish", "password": "b"}',
        '{"password": "swordfish',
    ],
)
def test_arguments_are_masked_however_their_json_is_laid_out(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "a", "arguments": arguments}}
    with kernel.open(":memory:", redact=True) as log:
        records = log.session().record({"role": "assistant", "tool_calls": [call]})
    assert "swordfish" not in repr(records)
