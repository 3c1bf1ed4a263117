"""The real SDKs' clients, on a mock transport."""

import json

import httpx2


class Server:
    """Answers each request with the next of `replies`: a body, a stream's chunks, or an error."""

    def __init__(self, format, *replies):
        self.format, self.replies, self.requests = format, list(replies), []
        http = httpx2.Client(transport=httpx2.MockTransport(self._handle))
        url = "http://provider.invalid"
        if format == "gemini":
            from google import genai

            options = {"httpx_client": http, "base_url": url}
            self.client = genai.Client(api_key="none", vertexai=False, http_options=options)
        elif format == "anthropic":
            import anthropic

            self.client = anthropic.Anthropic(api_key="none", base_url=url, http_client=http)
        else:
            import openai

            self.client = openai.OpenAI(api_key="none", base_url=url, http_client=http)

    def _handle(self, request):
        self.requests.append(json.loads(request.content))
        reply = self.replies.pop(0)
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, dict):
            return httpx2.Response(200, json=reply)
        lines = [
            (f"event: {chunk['type']}\n" if "type" in chunk else "") + f"data: {json.dumps(chunk)}"
            for chunk in reply
        ]
        text = "\n\n".join(lines) + "\n\n"
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

    def send(self, request):
        """The SDK's own response object."""
        client = self.client
        if self.format == "gemini":
            config = {"system_instruction": request.get("system_instruction")}
            return client.models.generate_content(
                model="m", contents=request["contents"], config=config
            )
        if self.format == "anthropic":
            return client.messages.create(model="m", max_tokens=9, **request)
        api = client.chat.completions if self.format == "openai" else client.responses
        return api.create(model="m", **request)

    def chunks(self):
        """A stream without the SDK's accumulator."""
        if self.format == "gemini":
            return self.stream()
        turns = "input" if self.format == "openai-responses" else "messages"
        return list(self.send({turns: [], "stream": True}))

    def stream(self):
        """What the SDK has at the end of a stream."""
        client, messages = self.client, [{"role": "user", "content": "hi"}]
        if self.format == "gemini":
            return list(client.models.generate_content_stream(model="m", contents="hi"))
        if self.format == "anthropic":
            with client.beta.messages.stream(model="m", max_tokens=9, messages=messages) as stream:
                return stream.get_final_message()
        if self.format == "openai-responses":
            with client.responses.stream(model="m", input=messages) as stream:
                return stream.get_final_response()
        with client.chat.completions.stream(model="m", messages=messages) as stream:
            return stream.until_done().current_completion_snapshot
