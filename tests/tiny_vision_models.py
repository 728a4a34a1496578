"""Small random LLaVA and SmolVLM models, with their processors."""

import torch
import transformers

from tiny_models import VOCAB_SIZE, tiny_tokenizer

SIDE = 32
# Like LLaVA's own, this drops a message that is not a list of parts.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | upper }}: "
    "{% for part in message['content'] %}{% if part['type'] == 'image' %}<image>"
    "{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_TAGS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TEXT = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE + 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "image_size": SIDE,
    "patch_size": 8,
}


def _tokenizer():
    tokenizer = tiny_tokenizer(add_bos=True)
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens([*_TAGS, *grid], special_tokens=True)
    return tokenizer


def _save(folder, config, processor):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # large, and no bias or norm left at its neutral value
        weight.data += torch.randn_like(weight) * 0.12
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_llava(folder, tower="clip"):
    """A picture takes 16 tokens."""
    clip = tower == "clip"
    strategy = "default" if clip else "full"
    config = transformers.LlavaConfig(
        text_config=dict(_TEXT),
        vision_config={"model_type": f"{tower}_vision_model", **_VISION},
        image_token_index=VOCAB_SIZE,
        vision_feature_select_strategy=strategy,
    )
    square = {"height": SIDE, "width": SIDE}
    images = (
        transformers.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=square)
        if clip
        else transformers.SiglipImageProcessorPil(size=square)
    )
    processor = transformers.LlavaProcessor(
        images, _tokenizer(), 8, strategy, CHAT_TEMPLATE, num_additional_image_tokens=int(clip)
    )
    return _save(folder, config, processor)


def save_smolvlm(folder):
    """A picture is up to five tiles of 4 tokens."""
    config = transformers.Idefics3Config(
        text_config=dict(_TEXT),
        vision_config=dict(_VISION),
        image_token_id=VOCAB_SIZE,
        scale_factor=2,
        pad_token_id=0,
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 2 * SIDE}, max_image_size={"longest_edge": SIDE}
    )
    processor = transformers.Idefics3Processor(images, _tokenizer(), 4, CHAT_TEMPLATE)
    return _save(folder, config, processor)


class Transformers:
    """The slow, plain way: the model's own processor, and one whole pass."""

    def __init__(self, folder, **processing):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model, self._processing = load(folder, dtype=torch.float32), processing

    def inputs(self, text, images):
        options = {"images": images, **self._processing} if images else {}
        return self.processor(text=text, return_tensors="pt", **options)

    def chat(self, text, images):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        messages = [{"role": "user", "content": content}]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True)

    def greedy(self, text, images, count):
        inputs = self.inputs(text, images)
        tokens = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return tokens[0, inputs["input_ids"].shape[1] :].tolist()

    def loglikelihood(self, context, answer, images):
        inputs = self.inputs(context + answer, images)
        start = self.inputs(context, images)["input_ids"].shape[1]
        with torch.inference_mode():
            rows = self.model(**inputs).logits[0, start - 1 : -1].log_softmax(-1)
        return float(rows.gather(1, inputs["input_ids"][0, start:, None]).sum())
