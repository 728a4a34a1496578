"""One answer about a picture.

Usage: et_answer_rivals.py runner|transformers MODEL PICTURE N THREADS
It prints et-generate's keys. Neither rival is charged for preparing the picture.
"""

import json
import sys
import time
from pathlib import Path

import torch
from PIL import Image

PROMPT = "Describe this image in detail."


def runner(pte, image, count, threads):
    from executorch.extension.llm import runner as llm

    from edgewise_et_eval.engine.preprocessing import read_preprocessor
    from edgewise_et_eval.pte.runtime import native

    native()._unsafe_reset_threadpool(threads)
    folder = Path(pte).parent
    preprocessor = read_preprocessor(folder, split=False)
    (tile,) = preprocessor.tiles(image)
    before, after = preprocessor.spell(image.size, 1).split("<image>")
    inputs = [
        llm.make_text_input(f"<|im_start|>User:{before}"),
        llm.make_image_input(torch.from_numpy(preprocessor.pixels(tile))),
        llm.make_text_input(f"{after}{PROMPT}<end_of_utterance>\nAssistant:"),
    ]
    model = llm.MultimodalRunner(pte, str(folder / "tokenizer.json"))
    pieces, marks, began = [], [], []

    def take(piece):
        pieces.append(piece)
        marks.append(time.perf_counter())

    config = llm.GenerationConfig(max_new_tokens=count, temperature=0, echo=False)
    # It loads inside `generate`, so only its own clock tells when the prompt began.
    model.generate(
        inputs, config, take, lambda s: began.append(s.first_token_ms - s.inference_start_ms)
    )
    return "".join(pieces).removesuffix("<end_of_utterance>"), began[0] / 1000, marks


def transformers(name, image, count, threads):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": PROMPT}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    marks = []

    class Clock:
        def put(self, _):
            marks.append(time.perf_counter())

        def end(self):
            pass

    started = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False, streamer=Clock())
    new = tokens[0, inputs["input_ids"].shape[1] :]
    return processor.decode(new, skip_special_tokens=True), marks[1] - started, marks[1:]


if __name__ == "__main__":
    side, model, picture, count, threads = sys.argv[1:]
    answer = {"runner": runner, "transformers": transformers}[side]
    text, first, marks = answer(model, Image.open(picture), int(count), int(threads))
    speed = (len(marks) - 1) / (marks[-1] - marks[0])
    print(
        "\n"
        + json.dumps({"text": text, "first_token_seconds": first, "decode_tokens_per_s": speed})
    )
