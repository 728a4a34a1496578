"""Loading the source model in transformers, and showing it pictures."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from edgewise_core.errors import ModelError
from edgewise_core.system.files import read_json_object
from edgewise_core.vision.gallery import MODEL_TYPES, Embeddings

if TYPE_CHECKING:
    from PIL.Image import Image


class SourceModel:
    """In float32, on CUDA if there is one."""

    def __init__(self, folder: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        self.folder = folder
        self.sees = read_json_object(folder / "config.json").get("model_type") in MODEL_TYPES
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        kind = "AutoModelForImageTextToText" if self.sees else "AutoModelForCausalLM"
        try:
            model, report = getattr(transformers, kind).from_pretrained(
                folder,
                dtype=torch.float32,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
            self.model = model.to(self.device).eval()
        except torch.OutOfMemoryError:
            raise ModelError(
                "The source model does not fit the GPU in float32. To run it on the CPU, set "
                "CUDA_VISIBLE_DEVICES to nothing."
            ) from None
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{folder} lacks weights such as {missing[0]}. Fetch it again.")

    @functools.cached_property
    def image_processor(self) -> Any:
        # torchvision's resizing differs from Pillow's, and must not depend on what is installed.
        return transformers.AutoImageProcessor.from_pretrained(
            self.folder, backend="pil", trust_remote_code=False
        )

    def pixels(self, image: "Image", rows: int) -> Embeddings:
        """[tiles, 3, height, width], cut into tiles only if the picture takes `rows` for that."""
        config, options = self.model.config, {}
        if hasattr(self.image_processor, "do_image_splitting"):
            side = config.vision_config.image_size // config.vision_config.patch_size
            options["do_image_splitting"] = rows > (side // config.scale_factor) ** 2
        values = self.image_processor([image], return_tensors="np", **options)["pixel_values"]
        pixels: Embeddings = values.reshape(-1, *values.shape[-3:])
        return pixels

    def features(self, pixels: Embeddings) -> Embeddings:
        """[rows, width]"""
        tiled = hasattr(self.model.config, "scale_factor")
        with torch.inference_mode():
            rows = [
                self.model.get_image_features(tile[None] if tiled else tile).pooler_output[0]
                for tile in torch.from_numpy(pixels).to(self.device).split(1)
            ]
        features: Embeddings = torch.cat(rows).cpu().numpy()
        return features

    def embed_picture(self, image: "Image", rows: int) -> Embeddings:
        return self.features(self.pixels(image, rows))
