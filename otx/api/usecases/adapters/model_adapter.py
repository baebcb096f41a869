"""The bytes of one file of a model."""

from abc import ABC, abstractmethod


class IDataSource(ABC):
    """Bytes that are fetched only when they are needed."""

    @property
    @abstractmethod
    def data(self) -> bytes: ...


class ModelAdapter:
    def __init__(self, data_source: IDataSource | bytes) -> None:
        self.data_source = data_source

    @property
    def data(self) -> bytes:
        if isinstance(self.data_source, bytes | bytearray | memoryview):
            return bytes(self.data_source)
        if isinstance(self.data_source, IDataSource):
            return self.data_source.data
        raise ValueError(f"A model's data must be bytes or an IDataSource, not {type(self.data_source).__name__}.")

    @property
    def from_file_storage(self) -> bool:
        return isinstance(self.data_source, IDataSource)


class ExportableCodeAdapter(ModelAdapter):
    """Holds the zip that `deploy` makes."""
