"""Small random Hugging Face models, for every package's tests."""

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = [
    "Question: Which of these is the best answer to the question that was asked?\nAnswer: this",
    "The water in the river is colder than the air, and the light of the sun warms them both.",
    "One two three four five six seven eight nine ten. What is the capital of France? Paris.",
]
VOCAB_SIZE = 320


def tiny_tokenizer(*, add_bos=False):
    """Byte-level BPE with SmolLM2's special ids: BOS is 1 and EOS is 2."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_model(model_type="llama", *, seed=0, **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        # Large weights, so that a wrong position or mask moves the logits far.
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **{**settings, **overrides})
    return AutoModelForCausalLM.from_config(config).eval()


def save_tiny_model(folder, model_type="llama", *, add_bos=False, **overrides):
    """Write a model and its tokenizer as a Hugging Face folder, and return the folder."""
    tiny_model(model_type, **overrides).save_pretrained(folder)
    tiny_tokenizer(add_bos=add_bos).save_pretrained(folder)
    return folder


def reference_logits(model):
    """A function from ids to transformers' [len(ids), vocab] logits."""
    import torch

    def logits(tokens):
        with torch.inference_mode():
            return model(torch.tensor([list(tokens)])).logits[0].float().numpy()

    return logits
