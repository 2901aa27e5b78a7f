"""The exception hierarchy. Each message states the cause and, if there is one, the fix."""


class TileseekError(Exception):
    """The base class of all tileseek exceptions."""


class InvalidRequestError(TileseekError):
    """An argument, option or query is invalid."""


class TooLargeError(InvalidRequestError):
    """An input exceeds a documented limit."""


class NotFoundError(TileseekError):
    """A tile or source is not in the index, or its file is no longer at the indexed location."""


class ImageError(TileseekError):
    """A file cannot be read as an image."""


class CaptionError(TileseekError):
    """A file cannot be read as captions."""


class DataError(TileseekError):
    """The captions and images do not form a valid dataset."""


class TrainingError(TileseekError):
    """A training run cannot continue."""


class ModelError(TileseekError):
    """A model or bundle cannot be found, loaded or used."""


class ModelUnavailableError(ModelError):
    """A model's weights cannot be downloaded from the hub."""


class ExportError(ModelError):
    """An exported graph's outputs differ from those of its source model."""


class StoreError(TileseekError):
    """An index directory is missing, corrupt or not writable."""


class UnavailableError(TileseekError):
    """The service is temporarily unable to accept a request."""


class RequestCancelledError(TileseekError):
    """The caller cancelled the operation through `cancellation.cancel_when`."""


class ClusterError(TileseekError):
    """Connecting to a Ray cluster failed, or a job on it failed."""


class DeviceError(TileseekError):
    """The requested device is unusable."""


class MissingExtraError(TileseekError):
    """An optional dependency is not installed."""
