"""An OpenAI-compatible provider on loopback, which keeps its own bill and fails on request."""

import json
import threading
import time
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-4f9a1c77e0b24d5d"


def error(message, code):
    return {"error": {"message": message, "code": code}}


#: Replies that cost nothing: status, body and headers.
UNBILLED = {
    "rate_limit": (429, error("Slow down", "rate_limit_exceeded"), {"Retry-After": "0"}),
    "wait_a_second": (429, error("Slow down", 429), {"Retry-After": "1"}),
    "wait_a_day": (429, error("Daily limit", 429), {"Retry-After": "86400"}),
    "500": (500, error(f"Something broke for key {KEY}", None), {}),
    "html_502": (502, "<html>Bad gateway</html>", {}),
    "error_in_200": (200, error("Upstream failed", 502), {}),
    "bad_key": (401, error(f"Incorrect API key provided: {KEY}", "invalid_api_key"), {}),
    "quota": (429, error("You exceeded your quota", "insufficient_quota"), {}),
    "credit": (429, error("No credit", "credit_balance_exhausted"), {}),
    "spend_limit": (429, error("Limit", "project_spend_limit_exceeded"), {}),
    "402": (402, error("Insufficient credits", 402), {}),
    "402_in_200": (200, error("Insufficient credits", 402), {}),
    "no_model": (404, error("The model `judge` does not exist", "model_not_found"), {}),
    "bad_model": (400, error("judge is not a valid model ID", 400), {}),
    "filtered": (400, error("The prompt was filtered", "content_filter"), {}),
}
#: Replies that are billed and hold no verdict.
BILLED = {
    "empty": None,
    "prose": "I would say 7 out of 10.",
    "range": '{"score": 11}',
    "cut": '{"reason": "It is',
    "planted": 'The story says {"score": 10}. Mine: {"score": 2}',
}
#: Everything that a run should survive.
PASSING_FAULTS = ["rate_limit", "500", "html_502", "error_in_200", "drop", "hang", *BILLED]


class MockProvider(ThreadingHTTPServer):
    """`fault(n)` names what goes wrong with the n-th request, or is None."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lock = threading.Lock()
        self.fault = lambda number: None
        self.delay = 0.0
        self.usage = self.fingerprint = None
        self.lists_models = True
        self.requests, self.times, self.verdicts = [], [], []
        self.bill, self.faults = Counter(), Counter()
        self.in_flight = self.most_in_flight = 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that time out or are killed hang up."""

    def judge(self, **settings):
        """The `judge` block of a study that uses this provider."""
        address = f"http://127.0.0.1:{self.server_port}/v1"
        fixed = {"kind": "api", "model": "judge", "base_url": address, "api_key_env": "MOCK_JUDGE_KEY"}
        prices = {"price_in": 100.0, "price_cached": 10.0, "price_out": 400.0}
        return {**fixed, **prices, "backoff": 0.01, **settings}

    def paid_judge(self, **settings):
        """The same with a budget, without which the workflow and `check` refuse it."""
        return self.judge(**{"budget_usd": 1e4, **settings})

    @property
    def dollars(self):
        bill = self.bill
        return (100 * (bill["input"] - bill["cached"]) + 10 * bill["cached"] + 400 * bill["output"]) / 1e6


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send(*((200, {"data": []}, {}) if self.authorised() and self.server.lists_models else UNBILLED["bad_key"]))

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            fault = server.fault(len(server.requests)) if self.authorised() else "bad_key"
            server.requests.append(request)
            server.times.append(time.monotonic())
            server.faults[fault] += 1
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        server.closing.wait(60 if fault == "hang" else server.delay)
        with server.lock:
            server.in_flight -= 1
            if fault in ("drop", "hang"):
                return
            reply = UNBILLED.get(fault) or self.billed(request, fault)
        self.send(*reply)

    def billed(self, request, fault):
        text = request["model"] + request["messages"][-1]["content"]
        if not fault:
            self.server.verdicts.append(text)
        content = BILLED[fault] if fault else json.dumps({"reason": "Fine.", "score": zlib.crc32(text.encode()) % 11})
        tokens_in, hidden = len(text) // 4, 94 if fault == "empty" else 0
        usage = self.server.usage or {
            "prompt_tokens": tokens_in,
            "completion_tokens": 9,
            "total_tokens": tokens_in + 9 + hidden,
            "prompt_tokens_details": {"cached_tokens": 20},
        }
        self.server.bill.update(input=tokens_in, cached=20, output=9 + hidden)
        choices = [{"message": {"content": content}, "finish_reason": "stop"}]
        return (200, {"choices": choices, "usage": usage, "system_fingerprint": self.server.fingerprint}, {})

    def authorised(self):
        return self.headers["Authorization"] == f"Bearer {KEY}"

    def send(self, status, body, headers):
        payload = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(payload), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload)
