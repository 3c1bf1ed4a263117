"""A chat service for `uvicorn --workers 2`, which knows nothing of the kernel."""

import gzip
import json
import os
from urllib.request import Request, urlopen


async def app(scope, receive, send):
    """Posts the messages that it is sent, and answers with the model's reply and its own pid."""
    body = json.dumps({"model": "m", "messages": json.loads((await receive())["body"])}).encode()
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    with urlopen(Request(url, body, {"content-type": "application/json"})) as response:
        got, packed = response.read(), response.headers["content-encoding"]
    reply = json.loads(gzip.decompress(got) if packed else got)
    answer = [reply["choices"][0]["message"], os.getpid()]
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(answer).encode()})
