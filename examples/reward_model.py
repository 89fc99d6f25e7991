"""A Hugging Face reward model, loaded once by a small server that all reward workers ask.

    CUDA_VISIBLE_DEVICES=7 python examples/reward_model.py Skywork/Skywork-Reward-V2-Qwen3-0.6B &
    torchrun --nproc_per_node 7 train.py --data prompts.jsonl --reward examples/reward_model.py:preference

Start the job once the server says that it is ready. It listens only on this machine.
"""

import http.client
import json
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT = 8471


def preference(messages: list[dict[str, str]], port: int = PORT) -> float:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/", json.dumps(messages))
    return float(connection.getresponse().read())


def serve(name: str, port: int = PORT) -> None:
    import torch  # only here, so that the workers stay small
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            inputs = tokenizer.apply_chat_template(messages, return_tensors="pt").to(model.device)
            with torch.no_grad():
                score = model(**inputs).logits.item()
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(str(score).encode())

    HTTPServer.request_queue_size = socket.SOMAXCONN  # it answers one at a time, and every worker may be waiting
    server = HTTPServer(("127.0.0.1", port), Handler)
    print(f"{name} is ready on port {server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1], *map(int, sys.argv[2:]))
