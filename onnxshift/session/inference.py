"""An ONNX Runtime session that optimizes its model in memory and runs it on our kernels."""

import contextlib
import dataclasses
import gc
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import onnxruntime

from onnxshift.errors import OnnxShiftError
from onnxshift.report import Report
from onnxshift.session.options import NO_LAYERS, Request
from onnxshift.session.providers import requested, target_of
from onnxshift.session.runtime import StockSession
from onnxshift.session.screen import screen

_SELF_CHECK = "failed its self-check on the GPU"


class InferenceSession(StockSession):
    """Takes what `onnxruntime.InferenceSession` takes, and is one. The model and its file stay as they are.

    Where the model has a layer of ours, the library is registered with `sess_options`, and the whole network
    is tuned for this processor. `tune=False` prevents that, and `tune=True` tunes any model. `report` says
    what was done.
    """

    report: Report
    _model_path: str | None
    _model_bytes: bytes | None

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        tune: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        if not isinstance(tune, bool | None):
            raise OnnxShiftError(f"expected None, False or True for tune, got {tune!r}")
        options = sess_options or onnxruntime.SessionOptions()
        self.__request = Request(os.fspath(path_or_bytes), options, tune, kwargs)
        self.__open(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Each set of providers gets the graph that suits it. The runtime calls this to fall back, too."""
        self.__open(providers, provider_options)

    def disable_fallback(self) -> None:
        super().disable_fallback()
        self.__request.keywords["enable_fallback"] = 0

    def enable_fallback(self) -> None:
        super().enable_fallback()
        self.__request.keywords["enable_fallback"] = 1

    def __open(self, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> None:
        request = self.__request
        if onnxruntime.InferenceSession is InferenceSession and (request.saves or not request.optimizes):
            # Tools such as the runtime's quantizer make these sessions, and would save our nodes.
            report = _as_it_is(
                "a patched session that saves its model or has optimizations off is left alone"
            )
        elif not request.tune and (passed := screen(request.parsed, request.data_folder)):
            request.parsed.take()  # Frees it.
            report = dataclasses.replace(passed, why_not_tuned=NO_LAYERS)
        else:
            with _without_collection():
                self.report = self.__open_rewritten(providers, provider_options)
            return
        with _explaining(report):
            self.__load(request.source, providers, provider_options)
        self.report = report

    def __open_rewritten(self, providers: Sequence[Any] | None, provider_options: Any) -> Report:
        """Only a session tells which providers start. If they are not the expected ones, it is made again."""
        from onnxshift.session import stages  # Importing the IR takes longer than many loads.

        request = self.__request
        notes: list[str] = []
        wanted = requested(providers, provider_options) if providers else request.providers_in_options()
        tuning_failure = None
        while True:
            target, prepared = target_of(wanted, trusts_cuda=not notes), None
            try:
                with (
                    stages.prepared(request, target, tuning_failure) as prepared,
                    _explaining(prepared.report),
                ):
                    self.__load(prepared.source, providers, provider_options)
            except stages.Unusable as refusal:
                return self.__open_original(refusal, OnnxShiftError(refusal), providers, provider_options)
            except OnnxShiftError:
                raise
            except Exception as error:
                if _SELF_CHECK in str(error) and not notes:
                    notes.append(f"Standard ops run on the GPU in place of onnxshift's kernels: {error}")
                    warnings.warn(notes[0], RuntimeWarning, stacklevel=4)
                    continue
                if prepared and prepared.report.tuned:
                    tuning_failure = f"the runtime refused the tuned model: {error}"
                    continue
                report = self.__open_original(error, error, providers, provider_options)
                warnings.warn(report.notes[0], RuntimeWarning, stacklevel=4)
                return report
            started = {name: wanted[name] for name in self.get_providers() if name in wanted}
            if prepared.source is request.source and not target.prefers_standard:
                return prepared.report
            if target_of(started, trusts_cuda=not notes) == target:
                return dataclasses.replace(prepared.report, notes=prepared.report.notes + notes)
            wanted = started
            if providers:  # Those that failed are not tried, and do not complain, again.
                providers, provider_options = list(started.items()) or None, None

    def __open_original(self, cause: Exception, failure: Exception, *providers: Any) -> Report:
        """A model that we cannot rewrite still runs. If the runtime refuses it too, `failure` says more."""
        try:
            self.__load(self.__request.source, *providers)
        except Exception as error:
            raise failure from error
        return _as_it_is(str(cause))

    def __load(self, source: str | bytes, providers: Sequence[Any] | None, provider_options: Any) -> None:
        request = self.__request
        super().__init__(source, request.options, providers, provider_options, **request.keywords)
        # The base class keeps what it loaded. Programs read the path there, and our copy need not stay.
        self._model_path = request.source if isinstance(request.source, str) else None
        self._model_bytes = request.source if isinstance(request.source, bytes) else None


def patch() -> None:
    """Makes `onnxruntime.InferenceSession` ours, for applications that create their own sessions."""
    onnxruntime.InferenceSession = InferenceSession


def unpatch() -> None:
    """Undoes `patch`. Sessions that exist keep working."""
    if onnxruntime.InferenceSession is InferenceSession:
        onnxruntime.InferenceSession = StockSession


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Building a graph of thousands of nodes would set off Python's collector many times for nothing."""
    if was_on := gc.isenabled():  # Only a thread that will turn it on again may turn it off.
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _explaining(report: Report) -> Iterator[None]:
    """Adds our reasons to the runtime's error, which keeps its class for the programs that catch it."""
    try:
        yield
    except Exception as error:
        named = set(re.findall(r"\w+", str(error)))
        custom = {name.rpartition("::")[2] for name in report.unknown}
        # The runtime stops at the first op that it lacks, and would then lack the others.
        if reasons := report.explain(named | custom if named & custom else named):
            error.args = (f"{error}\n{reasons}",)
        raise


def _as_it_is(cause: str) -> Report:
    return Report(notes=[f"The model runs as it is: {cause}"], why_not_tuned="the model was not rewritten")
