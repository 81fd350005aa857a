"""Stands in for `vllm serve`: it notes how it was started and what it is sent, and answers with the prompt's end.

Like vLLM, it has a child process, which doesn't notice its parent's death.
"""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def reply_to(body):
    counts = {"num_draft_tokens": 8, "num_accepted_draft_tokens": 3}
    choice = {
        "token_ids": [*body["prompt"][-4:], *body["stop_token_ids"]],
        "finish_reason": "stop",
        "stop_reason": None,
    }
    usage = {"prompt_tokens_details": {"cached_tokens": 5}}
    return {"choices": [choice], "usage": usage, "metrics": {"speculative_decoding": counts}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"/health": None, "/v1/models": {"data": [{"max_model_len": 256}]}}[self.path])

    def do_POST(self):
        assert self.path == "/v1/completions"
        assert self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (notes / f"{os.getpid()}.request").write_text(json.dumps(body))
        self.reply(reply_to(body))

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        if body:
            self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    notes, arguments = Path(sys.argv[1]), sys.argv[2:]
    if "--fail" in arguments:
        print("(EngineCore) torch.OutOfMemoryError: CUDA out of memory", *["  a frame"] * 50, sep="\n")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    child = subprocess.Popen(["sleep", "600"])
    environment = {name: value for name, value in os.environ.items() if name.startswith(("VLLM", "CUDA"))}
    start = {"arguments": arguments, "environment": environment, "processes": [os.getpid(), child.pid]}
    (notes / f"{os.getpid()}.start").write_text(json.dumps(start))
    host, port = (arguments[arguments.index(flag) + 1] for flag in ("--host", "--port"))
    ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
