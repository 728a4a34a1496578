"""Loading the source model in transformers, and showing it pictures."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers

from edgewise_core.errors import ModelError, reason
from edgewise_core.source.checkpoint import Checkpoint, stored_values
from edgewise_core.source.widen import set_threads, stays_wide, stored_dtype, widen
from edgewise_core.vision.gallery import MODEL_TYPES, Embeddings

if TYPE_CHECKING:
    from PIL.Image import Image

LEGACY = transformers.__version__.startswith("4.")
"""ipex-llm needs transformers 4.45."""
_GPU_WORKSPACE = 2**31


def _is_plain_mlp(module: Any) -> bool:
    """One of the form of Llama's, which takes one tensor and gives one of its shape."""
    linears = {n: m for n, m in module.named_children() if isinstance(m, torch.nn.Linear)}
    up = linears.get("up_proj") or linears.get("gate_up_proj")
    if not (up and "down_proj" in linears and type(module).__name__.endswith("MLP")):
        return False
    alone = len(inspect.signature(module.forward).parameters) == 1
    return alone and bool(up.in_features == linears["down_proj"].out_features)


class SourceModel:
    """It computes in float32, on CUDA if there is a GPU that holds it. On the CPU, if
    `mapped`, 16-bit weights stay in their file and are widened on use."""

    def __init__(
        self,
        folder: Path,
        threads: int,
        mapped: Literal["none", "all"] = "none",
        *,
        gpu: bool = True,
    ) -> None:
        torch.set_num_threads(threads)
        self.folder, self._checkpoint = folder, Checkpoint.find(folder)
        self.sees = self._checkpoint.model_type in MODEL_TYPES and not LEGACY
        self.device = "cuda" if gpu and self._fits_gpu() else "cpu"
        dtype = stored_dtype(self._checkpoint.shards)
        narrow = mapped != "none" and dtype != torch.float32
        model = None
        if narrow and self.device == "cpu" and not self.sees:
            model = self._load_narrow(dtype)
        self.model = self._load(torch.float32) if model is None else model

    def _fits_gpu(self) -> bool:
        """By all of its memory, so that the same command takes the same device each day."""
        needed = 4 * stored_values(self._checkpoint.shards).total() + _GPU_WORKSPACE
        return bool(torch.cuda.is_available() and needed < torch.cuda.mem_get_info()[1])

    @contextlib.contextmanager
    def without_mlps(self) -> Iterator[None]:
        """They are most of a pass's time. Each works on one token alone, so a probe of caches,
        masks and positions has no need of them."""
        mlps = [module for module in self.model.modules() if _is_plain_mlp(module)]
        for mlp in mlps:
            mlp.forward = torch.zeros_like
        try:
            yield
        finally:
            for mlp in mlps:
                del mlp.forward

    def take_idle_cores(self, idle: Path, own: int, all_: int) -> None:
        """Run on `all_` threads while the file `idle` exists, and otherwise on `own`."""

        def look(*_: object) -> None:
            set_threads(all_ if idle.exists() else own)

        for layers in self.model.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(look)

    def _load_narrow(self, dtype: Any) -> Any:
        """None if it would not compute just what it does in float32."""
        model = self._load(dtype)
        wide = sum(w.numel() for w in model.state_dict().values() if w.dtype == torch.float32)
        if wide < stored_values(self._checkpoint.shards)["F32"]:
            return None
        widen(model)
        return model if stays_wide(model) else None

    def _load(self, dtype: Any) -> Any:
        options: dict[str, Any] = {"torch_dtype" if LEGACY else "dtype": dtype}
        if self._checkpoint.text_config.get("attn_logit_softcapping"):
            options["attn_implementation"] = "eager"  # sdpa leaves the cap out
        config = self._config()
        try:
            model, report = self._loader(config).from_pretrained(
                self.folder,
                config=config,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
            model = model.to(self.device).eval()
        except torch.cuda.OutOfMemoryError:
            raise ModelError(
                "The GPU has too little free memory for the source model in float32. Free it, or "
                "set CUDA_VISIBLE_DEVICES to nothing to run on the CPU."
            ) from None
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{self.folder} lacks weights such as {missing[0]}. Fetch it again.")
        return model

    def _config(self) -> Any:
        kind = self._checkpoint.model_type
        if kind not in transformers.CONFIG_MAPPING:
            raise ModelError(
                f"transformers {transformers.__version__} does not know the model type {kind}, and "
                "a model's own code is never run. Upgrade transformers, or name another source."
            )
        try:
            if LEGACY:
                values = self._checkpoint.config | self._checkpoint.legacy_rope
                return transformers.CONFIG_MAPPING[kind].from_dict(values)
            return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except ModelError:
            raise
        except Exception as error:  # each field's validator raises its own kind
            raise ModelError(
                f"transformers {transformers.__version__} cannot take the config of {self.folder}: "
                f"{reason(error)}. Mend it, or upgrade transformers."
            ) from error

    def _loader(self, config: Any) -> Any:
        """Any vision-language model can be given text, though few can be shown our pictures."""
        kind = type(config)
        if not self.sees and kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if not LEGACY and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        raise ModelError(
            f"transformers {transformers.__version__} cannot continue a text with a "
            f"{config.model_type} model. Name the language model that was exported."
        )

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
