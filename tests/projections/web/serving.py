"""The real command in a process of its own, and reading its pages without a browser."""

import html
import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from threading import Thread
from urllib.parse import urlencode, urlsplit

import uvicorn

import kernel
import projections
from projections.web.server import application


class Viewer:
    def __init__(self, url):
        self.url, self.host = url, urlsplit(url).netloc
        self.token = url.rpartition("token=")[2]

    def at(self, path, /, **query):
        return f"http://{self.host}{path}?{urlencode({'token': self.token, **query})}"

    def ask(self, address, method="GET", body=None, **headers):
        connection = HTTPConnection(self.host)
        connection.request(method, address.removeprefix(f"http://{self.host}"), body, headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def get(self, path, status=200, /, **query):
        response = self.ask(self.at(path, **query))
        assert response.status == status
        return response.body.decode()

    def words(self, path, status=200, /, **query):
        return words(self.get(path, status, **query))

    def follow(self, page, label):
        """The page behind the first link that begins with this text."""
        links = re.findall(r'<a [^>]*href="([^"#]*)[^>]*>(.*?)</a>', page, re.DOTALL)
        address = next(address for address, text in links if words(text).startswith(label))
        response = self.ask(html.unescape(address))
        assert response.status == 200
        return response.body.decode()


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@contextmanager
def viewing(target, *options):
    line = [sys.executable, "-c", "from cli.main import main; main()", "view", "--no-open"]
    line += ["--port", "0", "--json", "--log", str(target), *options]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        try:
            yield Viewer(json.loads(process.stdout.readline())["url"])
        finally:
            process.terminate()


@contextmanager
def in_a_thread(target, token="secret", port=0):
    """As `kernel view --write`, without the seconds that a process takes to start."""
    with kernel.open(target) as log, socket.create_server(("127.0.0.1", port)) as listener:
        pages = application(log, token, None, write=True)
        server = uvicorn.Server(uvicorn.Config(pages, log_config=None, ws="none"))
        thread = Thread(target=server.run, args=[[listener]])
        viewer = Viewer(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}")
        thread.start()
        try:
            yield viewer
        finally:
            server.should_exit = True
            thread.join()


def answer(chat, text, budget=None, **settings):
    """A reply with its receipt. Gives its seq."""
    context = projections.context(chat, budget=budget)
    message = {"role": "assistant", "content": text}
    return chat.record(message, context=context, request={"model": "m", **settings})[0].seq
