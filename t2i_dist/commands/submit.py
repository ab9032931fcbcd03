"""The `submit` command. `cli` gives it the `--config` option of `train`."""

from typing import Any, cast

import click


def _options(context: click.Context, name: str, words: list[str]) -> dict[str, Any]:
    """Parsed by the real command, so that a mistake shows now and not after the queue."""
    root = context.find_root()
    command = cast(click.Group, root.command).commands[name]
    return command.make_context(name, [*words], root).params


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--cluster", "profile", required=True, metavar="NAME|FILE",
    help="A cluster profile: a100, local, or a YAML file.",
)  # fmt: skip
@click.option(
    "--sweep", "sweeps", multiple=True, metavar="KEY=A,B",
    help="A run for each value. Given several times, a run for each combination.",
)  # fmt: skip
@click.option("--dry-run", is_flag=True, help="Check, and print what would be submitted.")
@click.argument(
    "words", nargs=-1, metavar="[KEY=VALUE]... | evaluate RUN [OPTIONS] | prepare SOURCE [OPTIONS]"
)
@click.pass_context
def submit(
    context: click.Context,
    profile: str,
    recipe: str,
    sweeps: tuple[str, ...],
    dry_run: bool,
    words: tuple[str, ...],
) -> None:
    """Queue training, `evaluate` or `prepare` on Slurm.

    Keys such as cluster.nodes=2 change the profile, and all others the recipe.
    """
    changes = [word for word in words if word.startswith("cluster.") and "=" in word]
    rest = [word for word in words if word not in changes]
    options = None
    if rest[:1] in (["evaluate"], ["prepare"]):
        if sweeps or context.get_parameter_source("recipe") != click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"`{rest[0]}` takes no --config or --sweep.")
        options = _options(context, rest[0], rest[1:])
    elif unknown := [word for word in rest if word.startswith("-")]:
        known = [name for option in context.command.params for name in option.opts]
        raise click.NoSuchOption(unknown[0], possibilities=[n for n in known if n[0] == "-"])
    from t2i_dist.cluster import executors, orders, settings

    cluster = settings.resolve(profile, changes)
    if options:
        make = orders.evaluation if rest[0] == "evaluate" else orders.preparation
        order = make(rest, options, cluster)
    else:
        order = orders.training(recipe, rest, sweeps, cluster, dry_run)
    if dry_run:
        print(executors.preview(order, cluster))
    else:
        executors.submit(order, cluster, main=context.obj)
