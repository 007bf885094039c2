"""llama.cpp's own converter, also for a tokenizer that it doesn't know.

`python -m benchmarks.converting FOLDER FILE...` writes each GGUF file, in the type that its name ends with:
`model-f16.gguf`, `mmproj-q8_0.gguf`.
"""

import runpy
import sys
from pathlib import Path

CONVERTER = Path(sys.prefix, "llama-converter")
"""`make test` puts it there."""


def main(folder: str, *files: str) -> None:
    sys.path[:0] = [str(CONVERTER), str(CONVERTER / "gguf-py")]
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "smollm"
    TextModel.no_mtp = True  # random models have no head for drafts, and Qwen3.5's converter would insist on one
    for file in files:
        part, _, number_type = Path(file).stem.lower().partition("-")
        sys.argv[1:] = [folder, "--outfile", file, "--outtype", number_type]
        if part == "mmproj":
            sys.argv.append("--mmproj")
        runpy.run_path(str(CONVERTER / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
