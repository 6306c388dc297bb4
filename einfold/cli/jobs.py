"""`einfold jobs`: the work that a server does by itself."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from einfold.cli.delivery import deliver
from einfold.cli.flags import AsJson, Output, Progress, Server, Token
from einfold.cli.resident import connect, pass_flags_on, print_table
from einfold.client.bars import format_clock
from einfold.engine.operands import is_sparse
from einfold.errors import ArgumentError, NotFoundError
from einfold.planner.form import Form

if TYPE_CHECKING:
    from einfold.client.clients import Job

app = typer.Typer(rich_markup_mode=None)
_Job = Annotated[str, Argument(help="Its name, its id, or the start of its id.")]
_SHORT_ID = 8  # Characters.
_HEADINGS = ("id", "name", "state", "done", "elapsed", "remaining", "submitted")


@app.callback(invoke_without_command=True, help="List, follow and cancel a server's jobs.")
@app.command("list")
def list_jobs(
    context: typer.Context,
    state: Annotated[str | None, Option(help="queued, running, done, failed or cancelled.")] = None,
    as_json: AsJson = False,
    server: Server = None,
    token: Token = None,
) -> None:
    """List your jobs, newest first, as `einfold jobs` alone does."""
    if pass_flags_on(context):
        return
    with connect(server, token) as client:
        infos = [job._target.info for job in client.jobs(state)]
    if as_json:
        typer.echo(json.dumps(infos))
    else:
        print_table([_HEADINGS, *map(_row, infos)])


@app.command()
def show(job: _Job, as_json: AsJson = False, server: Server = None, token: Token = None) -> None:
    """Say how far a job is, or why it failed."""
    with connect(server, token) as client:
        info = _find(client.jobs(), job)._target.info
    if as_json:
        typer.echo(json.dumps(info))
        return
    rows = dict(zip(_HEADINGS, _row(info))) | {"id": info["id"], "attempts": str(info["attempts"])}
    if info["slice_count"] > 1:
        rows["slices"] = f"{info['slices_done']:,} of {info['slice_count']:,}"
    if info["error"]:
        rows["error"] = info["error"]["detail"]
    print_table([*rows.items()])


@app.command()
def result(
    job: _Job,
    output: Output = None,
    server: Server = None,
    token: Token = None,
    progress: Progress = None,
) -> None:
    """Wait for a job, and print its result or write it to a file. Ctrl-C leaves it running."""
    with connect(server, token, progress) as client:
        value = _find(client.jobs(), job).result()
    if isinstance(value, np.ndarray | np.generic) or is_sparse(value):
        deliver(output, Form(value.shape, value.dtype), lambda _: value)
    elif output:
        raise ArgumentError("the job's result is not one array; leave out -o to see what it is")
    else:
        typer.echo(str(value))


@app.command()
def cancel(
    jobs: Annotated[list[str], Argument(help="Names, ids, or the starts of ids.")],
    server: Server = None,
    token: Token = None,
) -> None:
    """Stop jobs, or discard their results. If one is not found, none is cancelled."""
    with connect(server, token) as client:
        own = client.jobs()
        for job in [_find(own, word) for word in jobs]:
            job.cancel()


def _find(jobs: list["Job"], word: str) -> "Job":
    found = [job for job in jobs if word in (job.id, job.name)]
    if not found and len(word) >= _SHORT_ID:  # A mistyped name must not pass for a shorter start.
        found = [job for job in jobs if job.id.startswith(word)]
    if not found:
        raise NotFoundError(f"you have no job with the name or id {word!r}; finished jobs expire")
    if found[1:]:
        ids = ", ".join(job.id[:_SHORT_ID] for job in found)
        raise ArgumentError(f"{word!r} names {len(found)} jobs; give one's id, newest first: {ids}")
    return found[0]


def _row(info: dict[str, Any]) -> tuple[str, ...]:
    remaining = info["remaining_seconds"] if info["state"] == "running" else None
    return (
        info["id"][:_SHORT_ID],
        info["name"] or "",
        info["state"],
        f"{int(100 * info['fraction'])}%",
        format_clock(info["elapsed_seconds"]),
        "" if remaining is None else format_clock(remaining),
        f"{datetime.fromtimestamp(info['submitted_at']):%Y-%m-%d %H:%M}",
    )
