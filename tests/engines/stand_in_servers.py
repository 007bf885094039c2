"""Servers behind --base-url. What llama-server and Ollama send was recorded from them. vLLM's and SGLang's is from
their source, and OpenAI's from its documentation. The last message says what a server does."""

import asyncio
import json

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse

KEY = "sk-very-secret"
OWNERS = {"llama-server": "llamacpp", "vllm": "vllm", "sglang": "sglang", "ollama": "library"}
TOO_LONG = {
    "llama-server": {
        "error": {
            "code": 400,
            "message": "request (2031 tokens) exceeds the available context size (1024 tokens), try increasing it",
            "type": "exceed_context_size_error",
        }
    },
    "sglang": {
        "object": "error",
        "message": "This model's maximum context length is 99 tokens on this server.",
        "code": 400,
    },
    "ollama": {"error": "the input length exceeds the context length"},
}
CANT_SEE = {
    "llama-server": (
        "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj",
        500,
    ),
    "vllm": ("their-model is not a multimodal model", 400),
    "openai": ("Invalid content type. image_url is only supported by certain models.", 400),
}
CACHE_FULL = {"error": {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}}
OPENAI_TAKES = {
    "model",
    "messages",
    "stream",
    "stream_options",
    "user",
    "max_completion_tokens",
    "tools",
    "tool_choice",
    "reasoning_effort",
}


def event(delta, finish=None):
    return data({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def data(value):
    return f"data: {json.dumps(value)}\n\n"


def last_words(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def refusal(message, status=400):
    return JSONResponse({"error": {"message": message}}, status)


class Server:
    def __init__(self, kind):
        self.kind, self.bodies, self.headers, self.closed = kind, [], {}, False
        self.full_for = 0
        self.sees = True
        self.app = FastAPI()
        self.app.get("/v1/models")(self.models)
        self.app.post("/v1/chat/completions")(self.chat)
        self.app.post("/v1/completions")(self.completion)
        if kind == "ollama":
            self.app.get("/api/version")(lambda: {"version": "0.24.0"})
            self.app.post("/api/chat")(self.ollama_chat)
            self.app.post("/api/show")(lambda: {"capabilities": ["completion", *(["vision"] if self.sees else [])]})
        if kind == "sglang":
            self.app.get("/model_info")(lambda: {"is_generation": True, "has_image_understanding": self.sees})
        if kind == "vllm":
            self.app.post("/tokenize")(self.tokenize)

    @property
    def body(self):
        return self.bodies[-1]

    def models(self, request: Request):
        self.headers = dict(request.headers)
        name = "small:latest" if self.kind == "ollama" else "their-model"
        return {
            "object": "list",
            "data": [{"id": name, "object": "model", "owned_by": OWNERS.get(self.kind, "system")}],
        }

    async def tokenize(self, request: Request):
        thinks = (await request.json())["chat_template_kwargs"].get("enable_thinking")
        return {
            "count": 3,
            "max_model_len": 4096,
            "tokens": [1],
            "token_strs": ["assistant", "Ċ", *["<think>", "Ċ"] * bool(thinks)],
        }

    def refuse(self, body):
        roles = [message["role"] for message in body["messages"] if message["role"] != "system"]
        if self.kind == "openai" and "max_tokens" in body:
            return refusal(
                "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
            )
        if self.kind == "openai" and body.keys() - OPENAI_TAKES:
            return refusal(f"Unknown parameter: '{min(body.keys() - OPENAI_TAKES)}'.")
        if self.kind == "sglang" and body.get("top_k") == 0:
            return JSONResponse({"object": "error", "message": "top_k must be -1 (disable) or at least 1, got 0."}, 400)
        if self.kind == "vllm" and body.get("max_tokens", 0) > 4096:
            return refusal(
                "max_tokens=16384 cannot be greater than max_model_len=4096. Please request fewer output tokens."
            )
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            return refusal("Cannot set both add_generation_prompt and continue_final_message to true.")
        if roles != (["user", "assistant"] * len(roles))[: len(roles)]:
            return refusal("Conversation roles must alternate user/assistant/user/assistant/...")
        if len(body["messages"]) > 8:
            usual = {"error": {"message": "This model's maximum context length is 99 tokens.", "code": 400}}
            return JSONResponse(TOO_LONG.get(self.kind, usual), 400)
        if not self.sees and "image_url" in json.dumps(body) and self.kind in CANT_SEE:
            return refusal(*CANT_SEE[self.kind])
        order = last_words(body)
        if order == "page":
            return HTMLResponse("<html><head><title>502 Bad Gateway</title></head><body>nginx</body></html>", 502)
        return refusal(f"trouble with {KEY}", int(order)) if order.isdigit() else None

    async def chat(self, request: Request):
        self.bodies.append(body := await request.json())
        self.headers, self.closed = dict(request.headers), False
        return self.refuse(body) or StreamingResponse(self.events(last_words(body)), media_type="text/event-stream")

    async def events(self, order):
        try:
            if self.full_for:
                self.full_for -= 1
                yield data(CACHE_FULL)
                return
            yield event({"role": "assistant", "content": None})
            if order.startswith("say"):
                for word in order[3:].split(" "):
                    yield event({"content": word})
                    await asyncio.sleep(0.03)
                yield event({}, "stop")
                return
            yield event({"reasoning" if self.kind == "vllm" else "reasoning_content": "hm"}) + event(
                {"content": "so far"}
            )
            if order == "hang":
                await asyncio.sleep(30)
            elif order == "error":
                yield data({"error": {"message": "on fire"}})
            elif order.startswith("end "):
                yield event({}, order[4:])
            elif order != "cut":
                yield event(
                    {"tool_calls": [{"index": 0, "id": "call_1", "function": {"name": "f", "arguments": '{"a"'}}]}
                )
                yield event({"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]}, "tool_calls")
                usage = {"completion_tokens": 9, "prompt_tokens": 41, "prompt_tokens_details": {"cached_tokens": 40}}
                yield data({"choices": [], "usage": usage}) + "data: [DONE]\n\n"
        finally:
            self.closed = True

    async def completion(self, request: Request):
        self.bodies.append(await request.json())
        entry = {"id": 1296, "token": " three", "bytes": list(b" three"), "logprob": -0.5}
        columns = {
            "tokens": [" three"],
            "token_logprobs": [-0.5],
            "top_logprobs": [{" three": -0.5}],
            "text_offset": [0],
        }
        logprobs = {"content": [{**entry, "top_logprobs": [entry]}]} if self.kind == "llama-server" else columns
        chunks = [{"text": " three", "logprobs": logprobs}, {"text": "", "logprobs": None, "finish_reason": "length"}]
        return StreamingResponse((data({"choices": [chunk]}) for chunk in chunks), media_type="text/event-stream")

    async def ollama_chat(self, request: Request):
        self.bodies.append(body := await request.json())
        if len(body["messages"]) > 8 and body.get("truncate") is False:
            return JSONResponse(TOO_LONG["ollama"], 400)
        call = {"id": "call_1", "function": {"index": 0, "name": "f", "arguments": {"a": 1}}}
        messages = [{"content": "", "thinking": "hm"}, {"content": "so far"}, {"content": "", "tool_calls": [call]}]
        last = {
            "message": {"content": ""},
            "done": True,
            "done_reason": "stop",
            "prompt_eval_count": 41,
            "eval_count": 9,
        }
        lines = [*({"message": message, "done": False} for message in messages), last]
        return StreamingResponse((json.dumps(line) + "\n" for line in lines), media_type="application/x-ndjson")
