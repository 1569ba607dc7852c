"""What `bench` makes of its figures."""

import pytest

from onnxshift.measure.advice import advice, explanation
from onnxshift.measure.benchmark import Benchmark, Engine
from onnxshift.measure.profile import shares_of
from onnxshift.measure.runtime import CPU
from onnxshift.report import Refusal, Report


def result(seconds, error=0.0, ops=None, declined=(), provider=CPU):
    engines = [each and Engine(each, 0, None, error, ops) for each in seconds]
    return Benchmark("", [], provider, 0, *engines, None, None, Report(declined=list(declined)), [])


@pytest.mark.parametrize(
    ("stock", "session", "saved", "lowered", "expected"),
    [
        (1, 0.96, 0.97, 1.01, "the file as it is"),
        (1, 0.49, 0.6, 0.5, "(2.00x), which needs no library"),
        (1, 0.25, 0.5, 0.9, "InferenceSession in Python (4.00x); from other languages, the file"),
        (1, 0.5, 0.4, 0.9, "Deploy the file from `onnxshift optimize --target cpu` with the library (2.50x)"),
        (None, 0.5, None, None, "InferenceSession in Python."),
    ],
)
def test_the_simplest_of_the_fastest_forms_is_advised(stock, session, saved, lowered, expected):
    assert expected in advice(result((stock, session, saved, lowered)))


def test_advice_heeds_the_error_and_the_provider():
    assert "differs" in advice(result((1, 0.5, 0.5, 1), error=0.2))
    assert "--target" not in advice(result((1, 0.5, 0.5, 1), provider="CUDAExecutionProvider"))


def test_a_small_gain_explains_itself():
    line = explanation(result((1, 1, 1, 1), ops={"MatMul": 0.9, "BlurPool": 0.1}))
    assert "take 10%" in line and "MatMul takes the most (90%)" in line
    refusal = Refusal("blur", "Conv", "its filter is not constant")
    assert refusal.reason in explanation(result((1, 1, 1, 1), ops={"Conv": 1}, declined=[refusal]))


def test_a_loop_is_not_charged_for_its_body():
    def event(op, start, length):
        name, details = ("n_kernel_time", f'"op_name" : "{op}"') if op else ("model_run", "")
        return f'{{"cat" : "","dur" :{length},"ts" :{start},"name" :"{name}","args" : {{{details}}}}},\n'

    warm_up = [("Conv", 1, 900), (None, 0, 999)]
    run = [("Conv", 1001, 20), ("Add", 1025, 30), ("Add", 1060, 40), ("Loop", 1022, 80), (None, 1000, 105)]
    shares = shares_of("[\n" + "".join(event(*each) for each in warm_up + run) + "]")
    assert list(shares.items()) == [("Add", 0.7), ("Conv", 0.2), ("Loop", 0.1)]
