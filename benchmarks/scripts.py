"""The two scripts that people write today, as peers: `python -m benchmarks.scripts FOLDER|FILE.gguf PORT THREADS`.

The message carries the whole chat as JSON, which spares the client Gradio's sessions and changes no work.
"""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from benchmarks.clients import SAMPLING

Pieces = Callable[[Any, int], Iterator[str]]


def over_transformers(folder: str, threads: int) -> Pieces:
    import torch
    import transformers

    torch.set_num_threads(threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def pieces(messages: Any, max_tokens: int) -> Iterator[str]:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        options = {**inputs, **SAMPLING, "do_sample": True, "max_new_tokens": max_tokens, "streamer": streamer}
        threading.Thread(target=model.generate, kwargs=options).start()
        yield from streamer

    return pieces


def over_llama_cpp(path: str, threads: int) -> Pieces:
    import llama_cpp

    model: Any = llama_cpp.Llama(path, n_ctx=8192, n_threads=threads, n_threads_batch=threads, verbose=False)

    def pieces(messages: Any, max_tokens: int) -> Iterator[str]:
        for chunk in model.create_chat_completion(messages, max_tokens=max_tokens, stream=True, **SAMPLING):
            yield chunk["choices"][0]["delta"].get("content", "")

    return pieces


def main(model: str, port: str, threads: str) -> None:
    pieces = (over_llama_cpp if model.endswith(".gguf") else over_transformers)(model, int(threads))

    def chat(message: str, _: Any, max_tokens: float) -> Iterator[str]:
        text = ""
        for piece in pieces(json.loads(message), int(max_tokens)):
            yield (text := text + piece)

    page = gr.ChatInterface(chat, additional_inputs=[gr.Number()], api_name="chat", analytics_enabled=False)
    page.launch(server_port=int(port), ssr_mode=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
