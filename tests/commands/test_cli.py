import importlib.metadata
import subprocess
import sys

import pytest

from chatspace.cli import build_parser, main
from chatspace.settings import Settings


def test_a_flag_beats_a_variable_which_beats_the_default(monkeypatch):
    for name, value in {
        "TEMPERATURE": "0.1",
        "TOP_K": "5",
        "STOP": "END",
        "EXAMPLES": '["a", "b"]',
        "SHARE": "1",
    }.items():
        monkeypatch.setenv(f"CHATSPACE_{name}", value)
    settings = Settings.read(top_k="9")
    assert settings.sampling_defaults().given() == {"temperature": 0.1, "top_k": 9, "stop": ("END",)}
    assert (settings.examples, settings.share) == (("a", "b"), True)


def test_every_setting_is_a_flag():
    for name, field in Settings.model_fields.items():
        flag = ["--" + name.replace("_", "-"), *["1"] * (field.annotation is not bool)]
        assert name in vars(build_parser().parse_args(["serve", *flag]))


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--temperature", "-1"], {}, "--temperature: Input should be greater"),
        (["--auth", "hunter2"], {}, "--auth: it must look like USER:PASSWORD.$"),
        (["--api-key", ""], {}, "--api-key: it is empty"),
        ([], {"CHATSPACE_PORT": "many"}, "CHATSPACE_PORT: "),
        ([], {"CHATSPACE_APIKEY": "x"}, "did you mean CHATSPACE_API_KEY"),
        (["--titel", "x"], {}, "did you mean --title"),
        (["--max_tokens=3"], {}, "no flag --max_tokens: did you mean --max-tokens"),
        (["--frobnicate"], {}, "see `chatspace serve --help`"),
        (["--examples", "a", "b"], {}, "'b' belongs to no flag"),
        ([], {"CHATSPACE_EXAMPLES": "['a', 'b']"}, "CHATSPACE_EXAMPLES: a list must be JSON"),
        (["--presets", "~nobody.toml"], {}, "Can't read ~nobody.toml"),
        (["--presets", "nowhere.toml"], {}, "Can't read nowhere.toml"),
    ],
)
def test_a_bad_setting_is_named(flags, variables, words, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=words):
        main(["serve", *flags])


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"chatspace {importlib.metadata.version('chatspace')}\n"


def test_help_and_the_package_import_nothing_heavy():
    code = "import sys, chatspace.cli as cli; cli.build_parser().format_help(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "chatspace" in loaded and not loaded & {
        "gradio",
        "torch",
        "numpy",
        "numba",
        "transformers",
        "huggingface_hub",
    }
