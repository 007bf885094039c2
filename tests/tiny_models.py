"""Tiny random models. Their weights, biases and gains are large, so that leaving out any part shows."""

import copy
import re
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.fakes import CHATML

SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": None,
}


def byte_tokenizer():
    tokenizer = Tokenizer(
        models.BPE({char: at for at, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|im_end|>", chat_template=CHATML
    )


def randomise(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            norm = model.get_submodule(name.rpartition(".")[0])
            if name.endswith("expert_bias"):
                tensor.normal_(0, 0.2)
            elif name.endswith("bias"):
                tensor.normal_(0, 0.5)
            elif "norm" in name:
                neutral = 0 if re.match(r"Gemma[23]RMSNorm|Qwen3_5RMSNorm$", type(norm).__name__) else 1
                tensor.uniform_(neutral - 0.5, neutral + 0.5)
                if type(norm).__name__ == "Gemma4RMSNorm" and "q_norm" in name:  # nothing else scales its scores
                    tensor *= len(tensor) ** -0.5
            elif name.endswith("layer_scalar"):
                tensor.uniform_(0.4, 0.7)
            elif name.endswith("A_log") and tensor.ndim == 1:
                tensor.uniform_(-4, -1)
            elif tensor.ndim in (2, 3) and not name.endswith("A_log"):
                tensor.normal_(0, 1.2 * tensor.shape[-1] ** -0.5)
    return model.eval()


def tiny_model(folder, kind="llama", *, shard=None, tokenizer_from=None, **fields):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | fields))
    return save(
        randomise(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)),
        folder,
        shard,
        tokenizer_from,
    )


def tuned_copy(model, folder, seed=0, base_name=None, **lora):
    """With a random adapter on every linear layer of its blocks, which is saved in `folder`."""
    import peft

    config = peft.LoraConfig(
        **{"target_modules": "all-linear", "exclude_modules": ["per_layer_model_projection"], **lora}
    )
    torch.manual_seed(seed)
    tuned = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.15)
    tuned.peft_config["default"].base_model_name_or_path = str(base_name or "maker/base")
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def tiny_multimodal(folder):
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 32}, vision_config=vision, mm_tokens_per_image=4
    )
    return save(randomise(transformers.Gemma3ForConditionalGeneration(config)), folder)


def save(model, folder, shard=None, tokenizer_from=None):
    model.save_pretrained(folder, max_shard_size=shard or "1GB")
    if tokenizer_from:
        for file in tokenizer_from.glob("tokenizer*"):
            shutil.copyfile(file, folder / file.name)
    else:
        byte_tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([list(tokens)])).logits[0].float().numpy()


def greedy_text(model, engine, messages, count):
    """What `model.generate` writes for the prompt that `engine` makes."""
    tokens = torch.tensor([engine.render(messages).tokens])
    new = model.generate(tokens, do_sample=False, max_new_tokens=count, suppress_tokens=NOT_ASCII)[0, tokens.shape[1] :]
    return b"".join(map(engine.vocabulary.piece, new.tolist())).decode()


NOT_ASCII = list(range(94, 320))
"""The byte tokenizer's other tokens. Without them, a random model's reply is readable and never ends."""
ONLY_ASCII = dict.fromkeys(NOT_ASCII, -100)
