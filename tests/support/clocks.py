"""A clock for tests of private sites, which skips each wait for the reply time."""

from secagg.dp import Clock


class SkippingClock(Clock):
    """Adds each skipped wait to the system time. It still waits for a `job`, such as training."""

    def __init__(self):
        self.skipped_seconds = 0.0

    def get_time(self):
        return super().get_time() + self.skipped_seconds

    def wait_until(self, deadline, cancellation=None, job=None):
        if job:
            super().wait_until(deadline, cancellation, job)
        else:
            self.skipped_seconds += max(deadline - self.get_time(), 0)
