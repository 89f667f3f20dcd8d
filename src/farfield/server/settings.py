"""What `--set serve.*` changes."""

from pydantic import Field, PositiveFloat, PositiveInt

from farfield.core.settings import Section


class ServeSettings(Section):
    megabytes: PositiveFloat = Field(512, description="Of one request; all that wait may hold four times as much")
    megapixels: PositiveFloat = Field(400, description="Of one request, in millions of pixels or voxels")
    files: PositiveInt = Field(2000, description="Of one request")
    queue: PositiveInt = Field(64, description="Uploads that may arrive or wait at once")
    recent: PositiveInt = Field(50, description="The latest inputs, which /drift judges")
    format: str | None = Field(None, description="Of the outlines to correct, as for `predict`; default, masks")
