"""Quantises a model with gptqmodel, then chats with it. test_libraries.py runs this in the GPTQ environment."""

import os
import sys

import chatspace
from benchmarks.texts import Texts
from engines.sources.disk_cache import cached_folder


def quantise(folder):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    from gptqmodel import GPTQModel, QuantizeConfig

    model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=32))
    model.quantize([Texts(seed).passage(256) for seed in range(4)])
    model.save(str(folder))


source, scratch = sys.argv[1:]
os.chdir(scratch)  # gptqmodel writes logs where it runs
engine = chatspace.load(cached_folder("gptq", "1", quantise), quantize="gptq.int4")
reply = engine.generate(
    [{"role": "user", "content": "What is the capital of France?"}], chatspace.Sampling(temperature=0, max_tokens=9)
)
print("\n", engine.precision, repr(reply), flush=True)
os._exit(0)
