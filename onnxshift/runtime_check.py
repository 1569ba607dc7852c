"""Importing this fails, with the command to run, unless a usable ONNX Runtime is installed.

Whatever needs the runtime imports this first. pip cannot make the check: onnxruntime, onnxruntime-gpu and
the other builds share one folder, so requiring one of them would overwrite the user's own.
"""

from onnxshift.errors import OnnxShiftError

_OLDEST = (1, 20)


def _version() -> str | None:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "onnxruntime":
            raise
        return None
    return getattr(onnxruntime, "__version__", None)


def _complaint(version: str | None) -> str:
    from importlib import metadata

    # The plain name sorts first, and whoever has two builds wants the other.
    name = max(metadata.packages_distributions().get("onnxruntime", ()), default=None)
    if version:
        needed = f"onnxshift needs ONNX Runtime {_OLDEST[0]}.{_OLDEST[1]} or newer"
        return f"{needed}, and this is {version}: run `pip install --upgrade {name or 'onnxruntime'}`"
    if name:
        cause = f"{name} has lost its files, as it does when another build of ONNX Runtime is uninstalled"
        return f"{cause}: run `pip install --force-reinstall --no-deps {name}`"
    return (
        "ONNX Runtime is not installed: run `pip install onnxruntime`, "
        "or `pip install onnxruntime-gpu` for an NVIDIA card"
    )


_found = _version()
if not _found or tuple(map(int, _found.split(".")[:2])) < _OLDEST:
    raise OnnxShiftError(_complaint(_found))
