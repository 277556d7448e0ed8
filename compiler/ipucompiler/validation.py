"""Reads users' TOML and checks it against pydantic models, with errors in our own words."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import pydantic

from ipucompiler import limits
from ipucompiler.errors import Error, suggest


class Settings(pydantic.BaseModel):
    """Immutable, hashable, and strict about unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        is_number = cls.model_fields[str(info.field_name)].annotation in (int, float)
        return not_boolean(value) if is_number else value


def not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"cannot be {value}. It should be a number.")
    return value


S = TypeVar("S", bound=Settings)


def validate(model: type[S], values: Mapping[str, Any], what: str, other_keys: Sequence[str] = ()) -> S:
    """`other_keys` were dealt with by the caller, and serve only as suggestions."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as failure:
        # A misspelt key also leaves the right one missing: name the cause, not the effect.
        problem = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = ".".join(map(str, problem["loc"])).removesuffix(".default")
    if problem["type"] == "extra_forbidden":
        keys = [known for known in (*dotted_keys(model), *other_keys) if known != key]
        raise Error(f"{what}: unknown setting {key!r}. {suggest(key, keys)}")
    if problem["type"] == "missing":
        raise Error(f"{what}: the setting {key!r} is missing.")
    if problem["type"] == "value_error":
        raise Error(f"{what}: {key + ' ' if key else ''}{problem['ctx']['error']}")
    raise Error(f"{what}: {key} cannot be {problem['input']!r}. {problem['msg'].replace('Input', 'It', 1)}.")


def dotted_keys(model: type[Settings]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Settings):
                yield from (f"{name}.{key}" for key in dotted_keys(kind))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > limits.SETTINGS_FILE_BYTES:
            raise Error(f"{path} is larger than the limit of {limits.SETTINGS_FILE_BYTES:,} bytes.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as failure:
        raise Error(f"cannot read {path}: {failure.strerror}.") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text, as TOML requires. Save it again as UTF-8.") from None
    except (ValueError, RecursionError) as failure:
        raise Error(f"{path} is not valid TOML: {failure}.") from None
