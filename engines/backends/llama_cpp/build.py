"""What is wrong with the installed build of llama.cpp."""

import re
from pathlib import Path

import llama_cpp as llama

FIRST_SOUND_GCC = 14


def has_broken_amx() -> bool:
    """Older GCCs optimise away most of the settings that ggml loads into Intel's matrix unit, and then it crashes."""
    if b"AMX_INT8 = 1" not in llama.llama_print_system_info():
        return False
    libraries = (Path(llama.__file__).parent / "lib").glob("libggml-cpu*.so")
    return any(made_by_old_gcc(library.read_bytes()) for library in libraries)


def made_by_old_gcc(library: bytes) -> bool:
    versions = re.findall(rb"GCC: \([^\0]*?\) (\d+)\.", library)
    return any(int(version) < FIRST_SOUND_GCC for version in versions)
