"""Sends cases to a native driver program, and judges what comes back. job.cc has the format."""

import io
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxshift.cases import Case
from onnxshift.spec import SPECS

Command = Sequence[str | Path]
_ONNX_TYPES = {"float32": 1, "float16": 10, "float64": 11, "uint8": 2, "int8": 3}


def _words(*words: object) -> bytes:
    return "".join(f"{word} " for word in words).encode()


def _attribute(value: object) -> bytes:
    if isinstance(value, str):
        return _words("string", len(value.encode())) + value.encode() + b" "
    array = np.asarray(value)
    kind = "float" if array.dtype.kind == "f" else "int"
    return _words(kind + "s", array.size, *array.tolist()) if array.ndim else _words(kind, array.item())


def encode(case: Case) -> bytes:
    parts = [_words(case.op_type, _ONNX_TYPES[case.x.dtype.name], len(case.attributes))]
    parts += [_words(name) + _attribute(value) for name, value in case.attributes.items()]
    parts.append(_words(len(case.inputs)))
    for name, given in zip(SPECS[case.op_type].input_names(), case.inputs, strict=True):
        array = np.empty(0) if given is None else given
        constant = given is not None and name not in case.feeds()
        parts.append(_words(int(constant), array.ndim, *array.shape, array.nbytes) + array.tobytes() + b" ")
    return b"".join(parts)


def targets(command: Command) -> list[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def run_cases(command: Command, cases: Sequence[Case]) -> list[np.ndarray | str]:
    """Each case's output, or the message of its refusal. `command` ends with the driver's arguments."""
    done = subprocess.run(command, input=b"".join(map(encode, cases)), capture_output=True, check=False)
    stream, results = io.BytesIO(done.stdout), []
    while line := stream.readline().decode():
        kind, _, rest = line.strip().partition(" ")
        if kind == "error":
            results.append(rest)
        else:
            *shape, size = map(int, rest.split())
            results.append(np.frombuffer(stream.read(size), cases[len(results)].output_type()).reshape(shape))
    if done.returncode:
        report = done.stderr.decode(errors="replace")
        raise RuntimeError(f"exit {done.returncode} in {list(cases[len(results) :][:1])}\n{report}")
    return results


def wrong_cases(command: Command, cases: Sequence[Case]) -> dict[str, float | str]:
    """The error, or the refusal, of each case that does not match the reference."""
    results = zip(cases, run_cases(command, cases), strict=True)
    errors = {case: got if isinstance(got, str) else case.error(got) for case, got in results}
    return {c.name: error for c, error in errors.items() if isinstance(error, str) or error > c.tolerance}
