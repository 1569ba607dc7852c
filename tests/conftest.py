"""Settings for every test."""

import os

# Both runtimes report usage to their makers by default. Tests send nothing anywhere.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
