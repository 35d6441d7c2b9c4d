"""What all sections of the settings share: strict checking, number types, and the rule for a resume."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]

# A resume is refused if a setting differs from the run's, unless its type is wrapped as in `MayChange[int]`.
Value = TypeVar("Value")
MAY_CHANGE = "may change on a resume"
MayChange = Annotated[Value, MAY_CHANGE]


class Section(BaseModel):
    """A group of settings. The string below each setting is its description in docs/settings.md."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def must_match_on_resume(self) -> dict[str, Any]:
        """Return the settings that are not marked `MayChange`, as JSON values by their dotted names."""
        values = self.model_dump(mode="json")
        settings: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            if MAY_CHANGE in field.metadata:
                continue
            value = getattr(self, name)
            if isinstance(value, Section):
                settings |= {f"{name}.{key}": inner for key, inner in value.must_match_on_resume().items()}
                if field.default is None:  # an optional section, whose presence matters too
                    settings[name] = "a section"
            else:
                settings[name] = values[name]
        return settings


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dictionaries as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
