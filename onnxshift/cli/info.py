"""`onnxshift info`."""

from onnxshift.cli import _options
from onnxshift.cli._output import say, say_json


def info(as_json: _options.Json = False) -> None:
    """Show what was built, and the runtime that it will use."""
    import onnx

    from onnxshift import library
    from onnxshift.session.runtime import onnxruntime
    from onnxshift.spec import DOMAIN, SPECS, VERSION

    build = library.build_info()
    facts = {
        "version": installed_version(),
        "library": library.get_library_path(),
        **{name: build[name] for name in ("isa", "isas", "cuda")},
        "domain": DOMAIN,
        "domain_version": VERSION,
        "ops": list(SPECS),
        "onnxruntime": onnxruntime.__version__,
        "providers": onnxruntime.get_available_providers(),
        "onnx": onnx.__version__,
    }
    if as_json:
        say_json(facts)
        return
    say(f"onnxshift     {facts['version']}")
    say(f"library       {facts['library']}")
    say(f"CPU kernels   {build['isa']} in use, of {', '.join(build['isas'])}")
    cuda = build["cuda"] and "built with toolkit {toolkit}, for {architectures}".format(**build["cuda"])
    say(f"CUDA kernels  {cuda or 'not built'}")
    say(f"ops           {', '.join(SPECS)} ({DOMAIN}, version {VERSION})")
    say(f"ONNX Runtime  {facts['onnxruntime']}, with {', '.join(facts['providers'])}")
    say(f"onnx          {facts['onnx']}")


def installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("onnxshift")
    except metadata.PackageNotFoundError:
        return "(not installed)"
