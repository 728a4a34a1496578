"""Tiny checkpoints of the architectures that xpu-gen implements."""

import base64
import json
import subprocess
import sys

from tiny_models import tiny_model, tiny_tokenizer

MOONLIGHT = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rms_norm_eps": 1e-2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": {"tie_word_embeddings": True, "max_position_embeddings": 1024},
    "llama3-biased": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "odd-sizes": {
        "vocab_size": 333,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 48},
    "moonlight": MOONLIGHT,
    # With sizes that let the native engine cache the latents alone.
    "deepseek-latent": MOONLIGHT
    | {"kv_lora_rank": 64, "v_head_dim": 32, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32},
    "deepseek-grouped": MOONLIGHT
    | {
        "q_lora_rank": 24,
        "n_group": 4,
        "topk_group": 2,
        "norm_topk_prob": False,
        "rope_interleave": False,
        "attention_bias": True,
        "moe_intermediate_size": 24,
        "v_head_dim": 40,
    },
}
MOONLIGHT_TOKENS = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>"]
MOONLIGHT_TOKENS += ["<|im_system|>", "<|im_middle|>"]


def unsettle(model):
    """Norms start as ones and biases as zeros, which would hide a missing one."""
    import torch

    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor += 0.2 * torch.randn_like(tensor)
    return model


def save_variant(folder, name, **saving):
    """Returns the transformers model."""
    model = unsettle(tiny_model(**VARIANTS[name]))
    model.save_pretrained(folder, **saving)
    tiny_tokenizer().save_pretrained(folder)
    return model


def write(source, output, *, bits=4, threads=1):
    """What `convert` writes, without the workers that then measure it."""
    from edgewise_core.source.checkpoint import Checkpoint
    from edgewise_core.source.record import Record
    from edgewise_xpu_gen.weights.conversion import write_folder

    checkpoint = Checkpoint.find(source)
    write_folder(checkpoint, output, bits, threads, print)
    Record(checkpoint.source).write(output)
    return output


def save_moonlight_tokenizer(folder):
    """A tiktoken file of single bytes, with Moonlight's special tokens after them."""
    for name in "tokenizer.json", "chat_template.jinja", "generation_config.json":
        (folder / name).unlink(missing_ok=True)
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tiktoken.model").write_text("".join(ranks))
    added = {256 + i: {"content": text, "special": True} for i, text in enumerate(MOONLIGHT_TOKENS)}
    settings = {
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "auto_map": {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def greedy_tokens(model, prompt, count):
    import torch

    tokens = list(prompt)
    with torch.inference_mode():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def command(name, *arguments, before=""):
    """The command line of a real process, which first runs the Python code `before`."""
    module = "weights.cli" if name == "xpu_convert" else "cli"
    code = f"{before}\nfrom edgewise_xpu_gen.{module} import {name}\n{name}()"
    return [sys.executable, "-c", code, *map(str, arguments)]


def run_process(name, *arguments, before="", **options):
    line = command(name, *arguments, before=before)
    return subprocess.run(line, capture_output=True, text=True, timeout=900, **options)
