"""Points to --set when a setting is typed as a flag that it does not have."""

from typing import Any

from typer.core import TyperGroup


class HintingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # By name, since Typer's versions keep this class in different packages.
            if type(error).__name__ == "NoSuchOption":
                _add_hint(error)
            raise


def _add_hint(error: Any) -> None:
    from covey.algorithms import ALGORITHMS
    from covey.runs.recipes import recipe_options
    from covey.runs.settings import NAMES

    name = error.option_name.removeprefix("--").replace("-", "_")
    known = name in NAMES or any(name in recipe_options(recipe) for recipe in ALGORITHMS.values())
    if known and any("--set" in parameter.opts for parameter in error.ctx.command.params):
        error.message += f". Give this setting as --set {name}=VALUE"
        error.possibilities = None
