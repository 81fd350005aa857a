"""What a row's output takes of the replies: its edges, its flagged pieces, and its column of edits."""

import shutil
from pathlib import Path

import pytest

from pipeline import Job, JobError
from pipeline.checkpoints.resolve import PinnedModel
from pipeline.driver.plan import plan_run
from pipeline.output.folder import OutputFolder
from pipeline.requests import FinishReason
from pipeline.worker import config

from .scripted import scripted

CODE = "```sh\nbook --seat\n```"
PIECES = {"max_tokens": 6}
MINIMAL = {"minimal": True}
KEEP = {"on_flag": "keep_source"}


@pytest.mark.parametrize(
    ("source", "reply", "output"),
    [
        ("Teh boat.", "```markdown\nThe boat.\n```", "The boat."),
        ("Teh boat.", "\n~~~~\r\nThe boat.~~~~\n", "The boat."),
        (f"Teh boat.\n{CODE}", f"```md\nThe boat.\n{CODE}\n```", f"The boat.\n{CODE}"),
        (CODE, f"````\n{CODE}\n````", CODE),
        (CODE, CODE, CODE),
        (f"{CODE}\nor\n{CODE}", f"{CODE}\nor\n{CODE}", f"{CODE}\nor\n{CODE}"),
        ("Two ways.", f"{CODE}\nor\n{CODE}", f"{CODE}\nor\n{CODE}"),
        ("Book it.", f"Run:\n{CODE}", f"Run:\n{CODE}"),
    ],
)
def test_a_fence_comes_off_only_where_it_wraps_the_reply(source, reply, output):
    assert scripted()(source, reply).text == output


def test_a_fence_that_the_prompt_shows_stays_in_a_cell_but_not_in_a_document():
    prompt, reply = "```\n{text}\n```", "```\nThe boat.\n```"
    assert scripted(prompt)("Teh boat.\n", reply).text == reply
    assert scripted(prompt, files=True)("Teh boat.\n", reply).text == "The boat.\n"
    done = scripted(prompt, chunking=PIECES)(f"Teh boat.\n\n{CODE}\n", reply)
    assert (done.text, done.flags) == (f"The boat.\n\n{CODE}\n", ())


def test_a_file_keeps_its_edges_and_line_ends_and_a_cell_is_the_reply():
    source, reply = "\r\n  One\r\ntwo.\r\n", "One\nTwo. "
    assert scripted(files=True)(source, reply).text == "\r\n  One\r\nTwo.\r\n"
    assert scripted()(source, reply).text == reply
    assert scripted(files=True, editing={"match_edges": False})(source, "```\nOne\n```").text == "```\nOne\n```"


def test_a_run_from_before_edges_were_matched_goes_on_without_that(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "stored")
    manifest = OutputFolder(str(stored / "run")).read_manifest()
    monkeypatch.setattr(config, "pin_for_backend", lambda job, _: PinnedModel(job.model, manifest.settings[0].revision))
    values = manifest.job | {"input": {"paths": [stored / "input"]}, "output": {"path": stored / "run"}}
    assert not plan_run(Job(**values)).resolve(manifest, 0).job.editing.match_edges
    for editing in {"match_edges": True}, MINIMAL:
        with pytest.raises(JobError, match="These settings differ"):
            plan_run(Job(**values, editing=editing))


def test_only_a_flagged_piece_keeps_its_source_and_the_row_says_which():
    replies = {"Teh fare is low.": "The fare is low.", "Pay 5 now,\nnot latre.": "Pay 7 now, not later."}
    done = scripted(chunking=PIECES, checks=KEEP)("\n\n".join(replies) + "\n", replies.get)
    assert (done.text, done.status) == ("The fare is low.\n\nPay 5 now,\nnot latre.\n", "ok")
    assert done.flags == ("source_kept", "number_lost", "number_invented")
    assert done.error == "piece 2 of 2, lines 3-4, keeps its source (number_lost, number_invented)"


def test_a_flagged_row_that_is_not_split_keeps_all_its_source():
    done = scripted(checks=KEEP)(" Pay 5 now.\n", "Pay now.")
    assert (done.text, done.flags) == (" Pay 5 now.\n", ("source_kept", "number_lost"))
    assert scripted(checks=KEEP)("Pay 5 nwo.", "Pay 5 now.").text == "Pay 5 now."


@pytest.mark.parametrize("editing", [{}, MINIMAL])
def test_a_check_of_the_whole_text_keeps_the_whole_source(editing):
    complete = scripted(chunking=PIECES, checks=KEEP | {"forbidden": "fare"}, editing=editing)
    done = complete("Here is teh boat.\n\nAnd its frae is low.", lambda piece: piece.replace("frae", "fare"))
    assert (done.text, done.flags) == ("Here is teh boat.\n\nAnd its frae is low.", ("source_kept", "forbidden_found"))
    assert done.error == "the whole text keeps its source (forbidden_found)" and not done.edits


def test_edits_are_offsets_into_the_whole_source_and_the_checks_judge_the_output():
    source = f"\U0001f6a2 Here is teh boat.\r\n\r\n{CODE}\r\n\r\nPay 5 for teh seat.\r\n"
    done = scripted(chunking=PIECES, editing=MINIMAL)(
        source, lambda piece: "Sure, here is the text:\n\n" + piece.replace("teh", "the").replace("5", "7")
    )
    assert (done.text, done.status, done.flags) == (source.replace("teh", "the"), "ok", ())
    assert done.edits == tuple((at, at + 3, "teh", "the") for at in (source.index("teh"), source.rindex("teh")))


def test_a_cut_reply_gives_its_edits_so_far_and_counts_as_cut_only_if_it_missed_some_text():
    complete, source = scripted(editing=MINIMAL), "Here is teh boat. It leaves in teh morning."
    done = complete(source, ("Here is the boat. It leave", FinishReason.LIMIT))
    assert (done.text, done.status) == ("Here is the boat. It leaves in teh morning.", "truncated")
    done = complete(
        source + " Be there.", ("Here is the boat. It leaves in the morning. Be there. I", FinishReason.LOOP)
    )
    assert (done.text, done.status, done.error) == (source.replace("teh", "the") + " Be there.", "ok", None)


def test_a_row_without_output_has_no_edits_and_one_without_prose_has_none_to_list():
    for chunking in {"max_tokens": None}, {"on_failure": "fail"}:
        done = scripted(editing=MINIMAL, chunking=chunking)("Teh boat.", ("", FinishReason.ERROR))
        assert (done.text, done.edits, done.status) == (None, None, "error")
    done = scripted(editing=MINIMAL)(CODE, "")
    assert (done.text, done.edits, done.flags) == (CODE, (), ("passed_through",))


def test_a_text_that_was_shortened_for_the_prompt_stays_whole():
    source = "Here is teh boat. " + "It floats well. " * 2000
    complete = scripted(editing=MINIMAL, chunking={"max_tokens": None}, context=40, truncate=True)
    done = complete(source, lambda piece: piece.replace("teh", "the"))
    assert (done.text, done.flags) == (source.replace("teh", "the"), ("input_truncated",))
