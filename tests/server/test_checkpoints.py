"""Jobs that go on from where they were, after their worker or their server is killed."""

from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest

import einfold
from einfold.options import ByLabel, read_options
from einfold.schemas.forms import form_of
from einfold.server.jobs import checkpoints, stages
from einfold.server.jobs.checkpoints import Checkpoint, Journal, JournalSetup
from einfold.server.jobs.einsums import EinsumProgress, contract_in_job
from einfold.server.jobs.programs import StagedRun, describe_program
from einfold.server.programs import ProgramSpec, program_cost
from einfold.server.spec import ContractionSpec, contraction_cost
from tests.server.test_data import flip_last_byte
from tests.serving import Server, is_gone, slow_product, until

CLIQUE = "ab,ac,ad,bc,bd,cd->a"
MATRICES = np.random.default_rng(0).random((6, 5, 5))


def each_resumed(run, folder, monkeypatch):
    """The outputs of a whole run, and then of one from each of the checkpoints that it wrote."""
    monkeypatch.setattr(checkpoints, "_RUN_PER_SAVE", 0)
    sent = []
    yield run(Journal(JournalSetup(folder, "job", None, 0, 0), sent.append))
    saved = [each for each in sent if isinstance(each, Checkpoint)]
    assert len({each.fraction for each in saved}) > 3
    for checkpoint in saved:
        reports = []
        yield run(Journal(JournalSetup(folder, "job", checkpoint, 99, 0), reports.append))
        assert min(reports) == Fraction(checkpoint.fraction), "it must not go back"


@pytest.mark.parametrize("is_scaled", [False, True])
def test_every_checkpoint_of_an_einsum_leads_to_its_answer(tmp_path, monkeypatch, is_scaled):
    forms, options = tuple(map(form_of, MATRICES)), read_options({"max_size": 5})
    spec = ContractionSpec(CLIQUE, forms, None, options, None, is_scaled)
    order = contraction_cost(spec).order

    def run(journal):
        progress = EinsumProgress(journal, journal.restore())
        return contract_in_job(spec, order, list(MATRICES), None, progress)

    for result, *exponent in each_resumed(run, tmp_path, monkeypatch):
        np.testing.assert_allclose(result * 2.0 ** sum(exponent), np.einsum(CLIQUE, *MATRICES))


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_every_checkpoint_of_a_program_leads_to_its_answer(tmp_path, monkeypatch, backend):
    def function(a, b):
        wide = np.broadcast_to(a @ b, (10**12, 5, 5))  # It must never be stored.
        is_large = (a @ a > 1).T
        totals = einfold.einsum(CLIQUE, a, b.T, wide[3], a, b, a + 1, max_size=5)
        b = np.tanh(b @ b) * wide[7] + 1j
        return totals, b, b[::-1], np.where(is_large, b @ a, totals), a

    monkeypatch.setattr(stages, "_LEAST_WORK", 1)
    graph, constants, _, results = einfold.Program.trace(function, *MATRICES[:2])._recording
    spec = ProgramSpec(graph, results, graph.inputs, ByLabel(backend=backend))
    program, _ = describe_program(spec, program_cost(spec), 2**20, False)

    def run(journal):
        return StagedRun(program, backend, None, journal).run([*MATRICES[:2], *constants])

    for outputs in each_resumed(run, tmp_path, monkeypatch):
        for output, expected in zip(outputs, function(*MATRICES[:2]), strict=True):
            np.testing.assert_allclose(output, expected, strict=True)
    assert len(list(tmp_path.iterdir())) > len(program["stages"]), "the sliced step saves some too"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"checkpoint_seconds": 0.01, "max_job_attempts": 2}
    with Server(tmp_path_factory.mktemp("saving"), **settings) as running:
        yield running


def test_a_job_that_is_killed_before_it_gets_anywhere_is_given_up(server):
    arguments, options = slow_product(2500)
    job = server.client.submit(*arguments, **options)
    for attempt in (1, 2):
        until(lambda attempt=attempt: job.progress().attempts == attempt)
        worker = until(lambda: [each for each in server.workers() if not is_gone(each)])[0]
        worker.kill()
        until(lambda worker=worker: is_gone(worker))
    with pytest.raises(einfold.JobError, match="max_job_attempts=2"):
        job.result()
    assert job.progress().state == "failed"
    until(lambda: not server.files())


def test_a_job_keeps_its_slices_through_kills_and_stops_unless_they_are_damaged(server):
    folder, endless = server.data / "checkpoints", [np.ones((150, 150))] * 6
    plan = einfold.plan(CLIQUE, *endless, max_size=1)
    job = server.client.submit(CLIQUE, *endless, optimize=plan, name="long")

    def saved_so_far():
        """Progress that a recorded checkpoint is past, which is so once two more have gone."""
        first = job.progress()
        now = until(lambda: (now := job.progress()).slices_done > first.slices_done and now)
        for _ in range(2):
            files = set(until(lambda: list(folder.iterdir())))
            until(lambda files=files: files.isdisjoint(folder.iterdir()))
        return now

    for stop in (server.kill, lambda: server.process.terminate() or server.process.wait()):
        before = saved_so_far()
        stop()
        server.start()
        after = job.progress()
        assert after.slices_done >= before.slices_done
        assert after.elapsed_seconds >= before.elapsed_seconds

    before, (worker,) = saved_so_far(), server.workers()
    worker.suspend()
    for path in folder.iterdir():
        with suppress(OSError):  # It is still empty, or the server has just removed it.
            flip_last_byte(path)
    worker.kill()
    until(lambda: job.progress().slices_done < before.slices_done)
    assert any("checkpoint is lost" in line["message"] for line in server.log())
    now = job.progress()
    assert (now.state, now.attempts) == ("running", 3), "a stop, or getting further, does not count"
    assert server.client.jobs()[0].name == "long"
    job.cancel()
    until(lambda: not list(folder.iterdir()))
