"""The time limit of a run, and the estimate of its remaining time."""

import logging
import math
import time

from ..utils import distributed

logger = logging.getLogger(__name__)

#: The remaining time is estimated after this many seconds of steps, and logged if it exceeds this many seconds.
_MEASUREMENT_SECONDS, _MIN_LOGGED_SECONDS = 2, 10


class Timer:
    """Measures a run from the construction on. With a time limit, its queries are collective operations.

    :param max_seconds: the time limit, or ``None``.
    :param logs_estimate: whether to log the estimated remaining time once.
    """

    def __init__(self, max_seconds: float | None, logs_estimate: bool) -> None:
        self.max_seconds, self.logs_estimate = max_seconds or math.inf, logs_estimate and distributed.is_main_process()
        #: The time that is reserved for the final validation.
        self.reserved_seconds = 0.0
        #: Whether the time limit has ended the run.
        self.timed_out = False
        self._start_time = self._step_start_time = time.monotonic()
        self._num_steps, self._measured_seconds, self._seconds_per_step = 0, 0.0, 0.0

    def get_progress(self, extra_seconds: float = 0.0) -> float:
        """Get the fraction of the time limit that is used after ``extra_seconds`` and the final validation."""
        if self.max_seconds == math.inf:
            return 0.0
        seconds = time.monotonic() - self._start_time + (extra_seconds + self.reserved_seconds)
        return distributed.all_reduce_max(seconds / self.max_seconds)

    def start_epoch(self) -> None:
        """Exclude the time since the last step from the step duration."""
        self._step_start_time = time.monotonic()

    def record_step(self, remaining_steps: float, has_warm_up: bool) -> None:
        """Update the mean step duration, which excludes the first step once there is a second one.

        :param remaining_steps: the number of steps after this one.
        :param has_warm_up: whether the first step captures or compiles, so that its duration is not representative.
        """
        now = time.monotonic()
        seconds, self._step_start_time = now - self._step_start_time, now
        if self._num_steps:
            self._measured_seconds += seconds
        first_estimate = 0.0 if has_warm_up else seconds
        self._seconds_per_step = self._measured_seconds / self._num_steps if self._num_steps else first_estimate
        self._num_steps += 1
        if self.logs_estimate and self._measured_seconds >= _MEASUREMENT_SECONDS:
            self.logs_estimate = False
            estimate, limit = remaining_steps * self._seconds_per_step, self.max_seconds - (now - self._start_time)
            if min(estimate, limit) > _MIN_LOGGED_SECONDS:
                suffix = "" if limit < estimate else ", plus validation"
                logger.info("Training will take about %s%s.", _format_duration(min(estimate, limit)), suffix)

    def has_time_for_step(self) -> bool:
        """Return whether another step and the final validation fit in the time limit, and update ``timed_out``."""
        self.timed_out = self.timed_out or self.get_progress(self._seconds_per_step) >= 1
        return not self.timed_out


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{round(seconds, -1):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
