"""Completion in the user's shell."""

import json

import click
from click import shell_completion

from .options import json_option

_PATHS = {"[JOB]", "FILE", "OUTPUT", "PATH"}  # as help shows them


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@json_option
def completion(shell: str, as_json: bool) -> None:
    """Print the script that completes commands in a shell.

    \b
    bash, in ~/.bashrc:    eval "$(redraft completion bash)"
    zsh, in ~/.zshrc:      eval "$(redraft completion zsh)"
    fish, in config.fish:  redraft completion fish | source
    """
    kind = shell_completion.get_completion_class(shell)
    assert kind
    script = kind(click.get_current_context().find_root().command, {}, "redraft", "_REDRAFT_COMPLETE").source()
    click.echo(json.dumps({"shell": shell, "script": script}) if as_json else script)


def offer_paths(command: click.Command) -> None:
    """Once a shell has our script, it completes file names only where a parameter's type asks for them."""
    for parameter in command.params:
        if parameter.type is click.STRING and (parameter.metavar or parameter.human_readable_name) in _PATHS:
            parameter.type = click.Path(readable=False)  # checks nothing, so that URLs and globs pass
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        offer_paths(inner)
