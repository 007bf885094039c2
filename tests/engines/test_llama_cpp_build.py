import llama_cpp
import pytest

from engines.backends.llama_cpp.build import has_broken_amx

OLD, NEW = b"GCC: (Debian 12.2.0-14+deb12u1) 12.2.0\0", b"GCC: (Ubuntu 14.2.0-4ubuntu2~24.04) 14.2.0\0"


@pytest.mark.parametrize(
    ("features", "compiler", "broken"),
    [
        (b"AMX_INT8 = 1", OLD, True),
        (b"AMX_INT8 = 1", NEW, False),
        (b"AMX_INT8 = 1", b"clang version 12.0.1\0", False),
        (b"AVX2 = 1", OLD, False),
    ],
)
def test_amx_is_avoided_only_where_an_old_gcc_built_it(features, compiler, broken, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libggml-cpu.so").write_bytes(b"\x7fELF\0" + compiler)
    monkeypatch.setattr(llama_cpp, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(llama_cpp, "llama_print_system_info", lambda: features)
    assert has_broken_amx() == broken
