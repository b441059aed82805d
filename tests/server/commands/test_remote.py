"""The commands' HTTP client, against a server that gives canned answers."""

import json
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.serving import COMMAND
from twinkv_common.errors import StartupError
from twinkv_server.commands.client import Remote, ReplyError

MODELS = json.dumps({"data": [{"id": "m", "max_model_len": 9}]})
CHAT = "/v1/chat/completions"


class Canned(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.path, self.headers["authorization"]))
        status, body, headers = self.server.answers[self.path]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST = answer  # noqa: N815


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Canned) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.answers = {"/v1/models": (200, MODELS, {})}
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_redirect_is_followed_without_the_key(server):
    server.answers = {"/v1/models": (307, "", {"location": "/new"}), "/new": (200, MODELS, {})}
    assert Remote.at(server.url, "first,second").ctx == 9
    assert server.seen == [("/v1/models", "Bearer first"), ("/new", None)]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, "", {}), "needs a valid key"),
        ((404, "", {}), r"no twinkv server answers .* \(Not Found\)"),
        ((200, "<html>", {}), "no twinkv server answers"),
        ((302, "", {"location": "/v1/models"}), "no twinkv server answers"),
    ],
)
def test_what_is_not_our_server(server, answer, message):
    server.answers["/v1/models"] = answer
    with pytest.raises(StartupError, match=message) as error:
        Remote.at(server.url, "sesame")
    assert "sesame" not in str(error.value)


def test_a_stream_splits_only_at_newlines_and_a_body_may_hold_any_text(server):
    server.answers[CHAT] = (200, ': ping\n\ndata: {"a": "\u2028\x85"}\r\n\r\ndata: [DONE]', {})
    assert list(Remote.at(server.url).chat({"text": "\udcff"})) == [{"a": "\u2028\x85"}]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, '{"error": {"message": "too long"}}', {}), "^too long$"),
        ((502, "<html>", {}), "HTTP Error 502: Bad Gateway"),
        ((307, "", {"location": "/new"}), "HTTP Error 307"),
        ((200, 'data: {"error": "broken"}\n\n', {}), "^broken$"),
        ((200, "data: {\n\n", {}), "not JSON"),
        ((200, "data: {}\n\n", {}), "closed the stream early"),
        ((200, "4\r\n", {"transfer-encoding": "chunked"}), "the server is gone"),
    ],
)
def test_a_reply_that_fails(server, answer, message):
    server.answers[CHAT] = answer
    with pytest.raises(ReplyError, match=message):
        list(Remote.at(server.url).chat({}))


def test_a_proxy_is_not_used_and_ctrl_c_exits_with_130(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        arguments = [*COMMAND, "chat", "--url", f"http://127.0.0.1:{silent.getsockname()[1]}"]
        with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as chat:
            connection, _ = silent.accept()
            with connection:
                chat.send_signal(signal.SIGINT)
                assert (chat.wait(60), chat.stderr.read()) == (130, b"")
