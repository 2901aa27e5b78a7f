"""The minimum transfer rate of request bodies and responses."""

import time

TRANSFER_TIMEOUT_SECONDS = 30.0
MIN_BYTES_PER_SECOND = 1000


class TransferDeadline:
    """Expires when a transfer falls `TRANSFER_TIMEOUT_SECONDS` behind `MIN_BYTES_PER_SECOND`.

    Credit is capped at the timeout, so a fast start does not pay for a long stall.
    """

    def __init__(self) -> None:
        self.expires_at = time.monotonic() + TRANSFER_TIMEOUT_SECONDS

    @property
    def remaining_seconds(self) -> float:
        return self.expires_at - time.monotonic()

    def record_progress(self, byte_count: int) -> None:
        self.expires_at = min(
            self.expires_at + byte_count / MIN_BYTES_PER_SECOND, time.monotonic() + TRANSFER_TIMEOUT_SECONDS
        )
