"""Finding the runtime that opens a model. Each declares itself by an entry point."""

import os
from importlib.metadata import entry_points
from pathlib import Path

from edgewise_core.backend import Backend, Opener, Opening
from edgewise_core.errors import EdgewiseError, UsageError, install_command

GROUP = "edgewise.runtimes"
# By these a model is known when its runtime's package is not there to ask.
_SIGNS = {
    "mnn": ("mnn-eval", "an MNN model", [".mnn", "llm_config.json"]),
    "executorch": ("et-eval", "an ExecuTorch model", [".pte", ".pt2"]),
    "xpu": ("xpu-gen", "a model for xpu-gen", ["xpu-gen.json", "_model.xml"]),
}


def open_model(model: str | os.PathLike[str], opening: Opening | None = None) -> Backend:
    name, runtimes = os.fspath(model), entry_points(group=GROUP)
    signs = _signs(Path(name))
    # The likely one first, as importing the others would take time.
    for runtime in sorted(runtimes, key=lambda one: (one.name not in signs, one.name)):
        opener: Opener = runtime.load()
        if (backend := opener(name, opening or Opening())) is not None:
            return backend
    for sign in signs:
        if sign not in runtimes.names:
            package, what, _ = _SIGNS[sign]
            raise EdgewiseError(
                f"{name} is {what}, and that runtime's package is not installed. "
                f"Run: {install_command(package)}"
            )
    export = "Export it with mnn-export, et-export or xpu-convert, and give what that writes"
    if any(Path(name).glob("*.safetensors")):
        raise UsageError(f"{name} is a Hugging Face model, not a file to ship. {export}.")
    if not Path(name).exists():
        raise UsageError(f"There is no file or folder {name}. Is it a Hub id? {export}.")
    raise UsageError(
        f"No installed runtime ({', '.join(sorted(runtimes.names)) or 'there is none'}) opens "
        f"{name}. Give an MNN folder, a .pte file, or a folder from xpu-convert or optimum-intel."
    )


def _signs(path: Path) -> list[str]:
    folder = path.parent if path.suffix.lower() == ".json" else path
    names = [file.name.lower() for file in (folder.iterdir() if folder.is_dir() else [path])]
    return [
        runtime
        for runtime, (_, _, ends) in _SIGNS.items()
        if path.exists() and any(name.endswith(tuple(ends)) for name in names)
    ]
