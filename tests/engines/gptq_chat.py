"""Quantises a model with gptqmodel, then scores a text with it. test_libraries.py runs this in the GPTQ environment."""

import json
import os
import sys

import chatspace
from benchmarks.texts import Texts

source, scratch, tokens = sys.argv[1:]
os.chdir(scratch)  # gptqmodel writes logs where it runs
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
from gptqmodel import GPTQModel, QuantizeConfig  # noqa: E402

model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=32))
model.quantize([Texts(seed).passage(80) for seed in range(4)])
model.save("quantised")
engine = chatspace.load("./quantised", quantize="gptq.int4")
reply = engine.generate(json.loads(tokens), chatspace.Sampling(max_tokens=4, prompt_logprobs=40))
scores = [token.logprob for token in reply.prompt_logprobs]
print("\n", json.dumps([engine.precision, reply.completion_tokens, scores]), flush=True)
os._exit(0)
