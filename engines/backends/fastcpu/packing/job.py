"""Packing a whole checkpoint: its language model, and its vision tower if we have a description of that."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from ....errors import LoadError, UnsupportedModel
from ....prompting.vocabulary import read_vocabulary
from ....runtime.backend import Feed
from ....sources.checkpoints import explained, longest_context, read_config, read_tokenizer
from ....sources.source import Source
from ....system.machine import require_memory
from ..architectures import family_for
from ..architectures.blocks import LanguageModel
from ..architectures.configs import check_config
from ..kernels.team import Team
from ..runner import Runner
from .checking import mean_kl, pack_within
from .network import Network, Precision
from .reading import WATCHED, Profile, read_model
from .tower import pack_tower

LARGEST_KL = 0.01
SAMPLE = (
    "The ferry left the harbour at 6:45, an hour late, because a lorry had stalled on the ramp. Most passengers went "
    'below for coffee. One stayed on deck and asked the mate how they steered in fog. "Radar, mostly," she said, '
    '"and we slow down." To work out the crossing time, divide the distance by the speed:\n\n'
    "def hours(miles, knots):\n    return miles / knots\n\n"
    "At 12 knots, 30 nautical miles take two and a half hours. If the tide runs against the ship, it takes longer, "
    "so the timetable allows three. Nobody on board seemed to mind."
)


@torch.no_grad()
def pack(source: Source, folder: Path) -> None:
    torch.set_num_threads(1)  # the parent is compiling on the other core
    config, tokenizer = read_config(source), read_tokenizer(source)
    text_config = config.get_text_config()
    family = family_for(text_config.model_type)
    check_config(text_config, family.FIELDS)
    model, missing = read_model(source, config)
    language = LanguageModel(model.get_decoder(), model.get_output_embeddings(), text_config, config)
    profile = Profile(model)
    needed = {profile.name_of(weight) for part in (language.decoder, language.head) for weight in part.parameters()}
    if lacking := needed & missing:
        raise LoadError(f"{source.name} has no weights for {min(lacking)}: is it a whole chat model?")
    require_memory(_packed_bytes(language), source.name)

    vocabulary, longest = read_vocabulary(tokenizer), longest_context(text_config)
    tokens = [
        token for token in [*vocabulary.start_tokens, *vocabulary.encode(SAMPLE)] if token < text_config.vocab_size
    ]
    tokens = tokens[: min(160, longest or 160)]
    language.decoder.set_attn_implementation(WATCHED)

    def float32_logits() -> Any:
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

    with explained(source), profile:
        reference = float32_logits().numpy()

    def pack_with(precision: Precision) -> float:
        net = Network(folder, profile, precision, takes_adapters=True)
        output = family.describe(net, language)
        net.finish(output.rows, output.width)
        if unused := needed - net.used:
            raise UnsupportedModel(f"fastcpu has no place for the weight {min(unused)}")
        runner = Runner(folder, 1, len(tokens), Team(1))
        return mean_kl(reference, runner.run([Feed(0, tokens, len(tokens))]))

    def loss() -> Any:
        """At tokens drawn from the model itself, the gradient's variance is the Fisher information."""
        logits = float32_logits()
        drawn = logits.detach().nan_to_num().softmax(1).multinomial(1, generator=torch.Generator().manual_seed(0))
        return logits.log_softmax(1).gather(1, drawn).sum() / len(tokens) ** 0.5

    if not (divergence := pack_within(LARGEST_KL, profile, pack_with, loss)) <= LARGEST_KL:
        raise UnsupportedModel(
            f"fastcpu isn't accurate enough on this model (KL {divergence:.3f} from float32, above {LARGEST_KL})"
        )
    if not missing and not pack_tower(model, profile, folder / "tower"):
        shutil.rmtree(folder / "tower", ignore_errors=True)
    metadata = {"longest": longest, "divergence": divergence, "tokenizer": tokenizer}
    (folder / "model.json").write_text(json.dumps(metadata), encoding="utf-8")


def _packed_bytes(language: LanguageModel) -> int:
    return int(sum(weight.numel() for part in (language.decoder.layers, language.head) for weight in part.parameters()))
