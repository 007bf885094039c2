"""llama.cpp's own converter, for models whose tokenizer it doesn't know: `python -m benchmarks.converting ARGS`."""

import runpy
import sys
from pathlib import Path

CONVERTER = Path(sys.prefix, "llama-converter")
"""`make test` puts it there."""

if __name__ == "__main__":
    sys.path[:0] = [str(CONVERTER), str(CONVERTER / "gguf-py")]
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "smollm"
    runpy.run_path(str(CONVERTER / "convert_hf_to_gguf.py"), run_name="__main__")
