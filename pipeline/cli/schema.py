"""`redraft schema`."""

import json

import click

from ..config.schema import job_schema
from .options import json_option


@click.command()
@json_option
def schema(as_json: bool) -> None:
    """Print a JSON Schema of the job file, for editors."""
    click.echo(json.dumps(job_schema(), indent=None if as_json else 2))
