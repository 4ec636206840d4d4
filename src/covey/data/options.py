"""What the user can say about how data is read."""

from dataclasses import dataclass

from covey.core.schema import Shape


@dataclass(frozen=True)
class Options:
    label: str | None = None
    regression: bool = False
    usual_labels: tuple[str, ...] = ("label", "labels", "target", "y")  # a table's, if `label` is not given
    client_column: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    image_size: Shape = ()  # height and width, or one number for both
    image_channels: int | None = None

    @property
    def label_names(self) -> tuple[str, ...]:
        return (self.label,) if self.label else self.usual_labels
