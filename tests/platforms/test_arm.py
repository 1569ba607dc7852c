"""The Arm wheel in the Arm build of ONNX Runtime, under QEMU."""

import pytest

from tests.platforms import systems

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def arm(shared):
    return systems.arm(shared / "arm")


def test_check(arm):
    assert "match the reference on CPUExecutionProvider (neon)" in arm.run(
        "python", "-m", "onnxshift", "check"
    )


# With SME, the runtime moves its convolutions to channels last. Without it, it keeps the file's layout.
@pytest.mark.parametrize(("processor", "is_last"), [("neoverse-n1", False), ("max,pauth=off", True)])
def test_networks_in_each_layout_of_the_runtime(arm, processor, is_last):
    ops = arm.run("python", systems.NETWORKS, QEMU_CPU=processor)
    assert ("NhwcFusedConv" in ops) == is_last
