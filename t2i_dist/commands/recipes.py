"""The `recipes` command."""

import shutil

import click


@click.command()
@click.argument("name", required=False, metavar="[NAME|FILE]")
def recipes(name: str | None) -> None:
    """List the recipes, or show all settings of one.

    Each setting has its value and its meaning. FILE is a recipe of your own.
    """
    from t2i_dist.runs import catalogue

    columns = shutil.get_terminal_size((160, 24)).columns
    print(catalogue.overview(columns) if name is None else catalogue.settings(name, columns))
