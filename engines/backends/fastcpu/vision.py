"""fastcpu's vision tower: the model's own code in torch, with the tower's layers on our kernels where they are packed."""

from pathlib import Path
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from ...errors import InvalidRequest, LoadError
from ...prompting.pictures import Features, Picture
from ...prompting.vocabulary import Vocabulary
from ...runtime.vision import Pause
from ...sources.checkpoints import explained, from_pretrained, model_class, read_config
from ...sources.source import Source
from ...vision.capture import CapturingVision
from ...vision.processor import Processor
from .kernels.attention import Attend
from .kernels.team import Team
from .program import Program
from .tower import Tower, find_tower


class FastCpuVision(CapturingVision):
    def __init__(self, source: Source, vocabulary: Vocabulary, program: Program, folder: Path, team: Team) -> None:
        processor, config = Processor(source), read_config(source)
        with explained(source):  # the weights are mapped, so those that are never used take no memory
            model, loading = from_pretrained(model_class(config), source, dtype="auto", output_loading_info=True)
        if loading["missing_keys"]:
            raise LoadError(
                f"This model can't see pictures, since it has no weights for {min(loading['missing_keys'])}."
            )
        self._program, self._tower = program, Tower(folder, team) if folder.is_dir() else None
        if self._tower:
            encoder = find_tower(model).encoder
            encoder.layers, encoder.forward = torch.nn.ModuleList(), self._encode_tiles
        # Torch's idle threads spin, and would take a core from ours.
        torch.set_num_threads(1 if self._tower else team.size)
        language_model = model.get_decoder()
        language_model.layers = torch.nn.ModuleList()
        mapped = {*language_model.parameters(), *model.get_output_embeddings().parameters()}
        for weight in set(model.parameters()) - mapped:
            weight.data = weight.data.float()
        for table in language_model.modules():
            if isinstance(table, torch.nn.Embedding):
                table.register_forward_hook(lambda _, __, rows: rows.float())
        super().__init__(model.eval(), processor, vocabulary)

    @property
    def _float_type(self) -> Any:
        return torch.float32

    def _progress(self) -> float:
        return 0 if self._tower else super()._progress()

    def _encode_tiles(self, inputs_embeds: Any, attention_mask: Any = None, **_: Any) -> BaseModelOutput:
        assert self._tower and (attention_mask is None or attention_mask.all()), "these towers' tiles have no padding"
        outputs = torch.empty_like(inputs_embeds)
        for number, patches in enumerate(inputs_embeds):

            def pause(share: float, done: int = number) -> None:
                self._job.pause((done + share) / len(outputs))

            outputs[number] = torch.from_numpy(self._tower.encode(patches.numpy(), pause))
        return BaseModelOutput(last_hidden_state=outputs)

    def encode(self, picture: Picture, prepared: dict[str, Any], pause: Pause) -> Features:
        features, program = super().encode(picture, prepared, pause), self._program
        if (
            not set(features.inputs) <= {one.rows.buffer for one in program.inputs}
            or (features.positions is not None and not any(any(rope.axes) for rope in program.ropes))
            or (features.bidirectional and not any(layer.bidirectional for layer in program.of_kind(Attend)))
        ):
            raise InvalidRequest(
                "fastcpu can't place this model's pictures: it needs --engine transformers.", "messages"
            )
        return features
