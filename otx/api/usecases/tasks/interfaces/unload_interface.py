from abc import ABC, abstractmethod


class IUnload(ABC):
    @abstractmethod
    def unload(self) -> None:
        """Free the memory and files that the task holds."""
