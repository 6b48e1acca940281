"""What a host's simulator needs in place of a deployed site's clock."""

from concurrent import futures

from secagg.dp import Clock


class StoppedClock(Clock):
    """Time does not pass, so a site with a budget neither waits for its reply time nor exceeds it."""

    def get_time(self) -> float:
        return 0.0

    def wait_until[Result](
        self,
        deadline: float,
        cancellation: futures.Future[None] | None = None,
        job: futures.Future[Result] | None = None,
    ) -> None:
        if job:
            futures.wait([job])
