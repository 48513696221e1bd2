"""What the init stage's plan holds."""

from typing import Any

from pydantic import Field

from trainprep._protocol import Change, Plan


class InitChange(Change):
    """One tensor to write. Its further fields are the settings that its scheme reads."""

    rule: str
    #: A scheme's name, or the `_target_` of a function.
    scheme: str
    #: The alias whose layer gives the fans, if that is not `path`.
    through: str | None = None
    aliases: list[str] | None = None
    #: The tensors that a reparametrized weight is computed from.
    stored_paths: list[str] | None = Field(None, alias="stored")
    #: The fields of the `Layout` that a forward showed, if the layer suggests another.
    layout: dict[str, Any] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {"scheme": self.scheme, "scale": 1.0, **(self.model_extra or {})}

    def stored(self) -> dict[str, Any]:
        """The stored form, which has the settings right after the scheme."""
        return (
            dict.fromkeys(("path", "rule", "scheme", *(self.model_extra or ()))) | super().stored()
        )


class InitPlan(Plan):
    changes: list[InitChange] = Field(default_factory=list)  # type: ignore[assignment]
    #: The parameters that are not written: loaded ones, those under `keep`, and the rest.
    loaded: list[str] = Field(default_factory=list)
    kept: list[str] = Field(default_factory=list)
    untouched: list[str] = Field(default_factory=list)
    #: The shapes that lazy tensors get, by path. None if the example batch is not run for that.
    materialised: dict[str, list[int]] | None = None
    #: What lsuv multiplied each weight by. Only `apply` knows that.
    lsuv_factors: dict[str, float] | None = None
