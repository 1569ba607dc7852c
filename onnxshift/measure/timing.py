"""Times several engines fairly in one process."""

import math
import time
from collections.abc import Callable, Mapping

# ONNX Runtime's and OpenVINO's idle threads spin for a while, and would slow whoever runs next.
_PAUSE_SECONDS = 0.06


def take_turns(
    engines: Mapping[str, Callable[[], object]], seconds: float = 1.0, rounds: int = 5
) -> dict[str, float]:
    """Returns each engine's best time for one call, in seconds.

    Each runs for about `seconds`, spread over `rounds` turns so that a drifting clock or a busy neighbour
    falls on all alike. A turn has at least one call.
    """
    best = dict.fromkeys(engines, math.inf)
    for _ in range(rounds):
        for name, run in engines.items():
            time.sleep(_PAUSE_SECONDS)
            end_of_turn = time.perf_counter() + seconds / rounds
            while True:
                start = time.perf_counter()
                run()
                end = time.perf_counter()
                best[name] = min(best[name], end - start)
                if end >= end_of_turn:
                    break
    return best
