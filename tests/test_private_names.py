"""Every name that we use and that its library doesn't promise to keep. Each such library has an upper pin."""

import importlib
import operator
import re

import gradio as gr
import pytest
from packaging.requirements import Requirement

from benchmarks.servers import ROOT

NAMES = {
    "gradio.blocks": ["Blocks.validate_queue_settings", "Blocks.run_startup_events"],
    "markdown_it.rules_inline.emphasis": ["tokenize"],
    "numba.core.cgutils": [
        "alloca_once_value",
        "false_bit",
        "for_range",
        "get_or_insert_function",
        "unpack_tuple",
        "voidptr_t",
    ],
    "numba.core.event": ["install_listener", "Listener"],
    "numba.core.registry": ["cpu_target.target_context.codegen"],
    "llvmlite.ir": ["VectorType"],
    "transformers.cache_utils": ["LinearAttentionCacheLayerMixin", "DummyLayer"],
    "transformers.configuration_utils": ["PreTrainedConfig._attn_implementation"],
    "transformers.modeling_utils": ["PreTrainedModel._init_weights"],
    "transformers.processing_utils": ["ProcessorMixin.check_argument_for_proper_class"],
    "transformers.utils.chat_parsing": ["ResponseParser"],
}


@pytest.mark.slow
@pytest.mark.parametrize("module", NAMES)
def test_the_names_exist_and_the_library_is_capped(module):
    operator.attrgetter(*NAMES[module])(importlib.import_module(module))
    [line] = re.findall(
        rf"^{module.partition('.')[0].replace('_', '-')}\b.*", (ROOT / "requirements.txt").read_text(), re.MULTILINE
    )
    assert any(limit.operator == "<" for limit in Requirement(line).specifier)


def test_gradios_queue_has_what_we_set_and_read():
    used = set(re.findall(r"\b_queue\.(\w+)", (ROOT / "chatspace/ui/gradio_queue.py").read_text()))
    assert len(used) > 5 and used <= set(dir(gr.Blocks().queue()._queue))
