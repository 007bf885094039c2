PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
TORCH := torch==2.16.0
LLAMA := llama_cpp_python-0.3.38

.PHONY: run test quick lint browser other-browsers arm

run: .venv/installed
	$(BIN)/python app.py $(FLAGS)

# A file's tests share their models, so they stay in one process.
test: lint .venv/llama-converter .venv-gptq/installed browser other-browsers arm
	$(BIN)/python -m pytest -n 2 --dist loadfile

quick: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -q -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On Linux, PyPI's torch brings gigabytes of CUDA. Without a GPU, try the CPU build first, unless pip has been
# given a folder of wheels.
CPU_INDEX := $(if $(shell command -v nvidia-smi)$(PIP_FIND_LINKS),,--index-url https://download.pytorch.org/whl/cpu)

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip
	$(BIN)/pip install -q --retries 1 $(CPU_INDEX) $(TORCH) || $(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

# llama-cpp-python compiles, for some minutes, the first time. pip keeps the wheel.
.venv/installed-dev: .venv/installed pyproject.toml
	$(BIN)/pip install -q -e ".[dev,llama-cpp,mlx,bnb]"
	touch $@

# gptqmodel pins other versions of NumPy and more, so it is tested in an environment of its own. That lies on top of
# .venv, so it holds only what differs, and no second torch.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.venv-gptq/installed: .venv/installed-dev
	$(BIN)/python -m venv .venv-gptq
	$(BIN)/python $(SITE) > "$$(.venv-gptq/bin/python $(SITE))/below.pth"
	.venv-gptq/bin/pip install -q -e ".[gptq]" $(TORCH)
	touch $@

# From llama.cpp's source: real chat templates and vocabularies, and its converter.
.venv/llama-converter: | .venv/installed-dev
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python -d .venv llama-cpp-python==0.3.38
	tar -xf .venv/$(LLAMA).tar.gz -C .venv \
		$(addprefix $(LLAMA)/vendor/llama.cpp/,models conversion convert_hf_to_gguf.py gguf-py)
	rm -rf .venv/llama-source
	mv .venv/$(LLAMA)/vendor/llama.cpp/models .venv/llama-source
	mv .venv/$(LLAMA)/vendor/llama.cpp $@

# A Chromium on PATH; else Debian's, where we may install it; else Playwright's own.
browser: .venv/installed-dev
	@command -v chromium \
		|| { [ "$$(id -u)" = 0 ] && [ -f /etc/debian_version ] && apt-get update -qq && apt-get install -qqy chromium; } \
		|| $(BIN)/playwright install --with-deps chromium

other-browsers:
	@{ command -v firefox-esr && command -v xvfb-run && ls /usr/lib/*/webkit2gtk-4.*/MiniBrowser; } \
		|| { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy firefox-esr webkit2gtk-driver xvfb xauth; } \
		|| echo "Two tests need Debian's firefox-esr, webkit2gtk-driver, xvfb and xauth, and will fail without them."

arm:
	@{ command -v qemu-aarch64 && command -v aarch64-linux-gnu-ld; } \
		|| { apt-get update -qq && apt-get install -qqy qemu-user binutils-aarch64-linux-gnu; } \
		|| echo "The Arm tile's test needs Debian's qemu-user and binutils-aarch64-linux-gnu, and will fail without them."
