"""Timelines, and prompt files as people save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cycleworld_core as cw
from cycleworld_core.io.notation import format_timeline, parse_timeline

TABLE = 'start,prompt\n0,"a red ball, gravity pulls down"\n2.5,gravity pulls left\n'
EXPECTED = cw.Timeline({0: "a red ball, gravity pulls down", 2.5: "gravity pulls left"})
WORDS = st.text("ab ,;[]|é猫", min_size=1, max_size=8).map(lambda text: " ".join(f"x{text}y".split()))
SEGMENTS = st.lists(
    st.tuples(st.dictionaries(WORDS, st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 40), st.integers(0, 3)),
    min_size=1,
    max_size=5,
)


def read(tmp_path, name, text, encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return cw.read_script(tmp_path / name, **options)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "\n\n" + TABLE.replace("\n", "\n\n").strip(),
        " Start ; PROMPT\n0;a red ball, gravity pulls down\n2,5;gravity pulls left\n;\n",
        "start;prompt\n0.000;a red ball, gravity pulls down\n2.500;gravity pulls left",
        "sep=;\nstart;prompt\n0;a red ball, gravity pulls down\n2,5;gravity pulls left",
        'prompt\tstart\ngravity pulls left\t2.5\n"a red ball, gravity pulls down"\t0\n',
        '"start", "prompt",\n"0", "a red ball, gravity pulls down",\n"2,5", gravity pulls left ,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    script = read(tmp_path, "s.CSV", text)
    assert script.videos == [EXPECTED] and not script.not_applied


def test_longlive_switches_at_its_published_frames(tmp_path, balls):
    (timeline,) = read(tmp_path, "s.jsonl", json.dumps({"prompts": list("abcdef")}) + "\n\n").videos
    prompts = [timeline.at(n * balls.chunk_seconds) for n in range(timeline.chunks(balls))]
    assert [3 * n for n in range(1, 80) if prompts[n] != prompts[n - 1]] == [42, 81, 120, 162, 201]
    assert len(prompts) == 80


def test_text_lines_are_videos_and_infinity_rope_counts_in_chunks(tmp_path):
    script = read(tmp_path, "s.txt", "A kite; a beach\r\n\r\nUp[5s] | Down[7,5s#] | Gone ; one | two | three\r\n")
    assert script.videos == [cw.Timeline({0: "A kite; a beach"}), cw.Timeline({0: "Up", 4.5: "Down", 12: "Gone"}, 22.5)]
    assert script.not_applied == {"hard cuts (#)", "subtitles"}


def test_times_and_percentages_are_read(tmp_path):
    table = "start,prompt,weight,transition\n0:00,a,,\n0:05,b,70%,0:02\n0:05,c,30 %,\n1:00:02.5,d,,"
    segments = [cw.Segment(0, "a"), cw.Segment(5, {"b": 0.7, "c": 0.3}, 2), cw.Segment(3602.5, "d")]
    assert read(tmp_path, "s.csv", table).videos == [cw.Timeline(segments)]


def test_helios_gives_a_video_for_each_id(tmp_path):
    table = 'id,prompt_index,prompt,refined_prompt\n3,10,"c, last",\n7,0,x,finer\n3,1,a,\n3,2,b,'
    script = read(tmp_path, "s.csv", table)
    assert script.videos == [
        cw.Timeline({0: "a", 9.625: "b", 19.25: "c, last"}, 28.875),
        cw.Timeline({0: "finer"}, 9.625),
    ]
    assert not script.not_applied and read(tmp_path, "s.csv", table, switch_every=2).videos[0].seconds == 6


def test_scopes_workflows_and_timelines_are_read(tmp_path):
    one, two = [{"text": "a", "weight": 100}], [{"text": "b", "weight": 70}, {"text": "c", "weight": 30}]
    rows = [(0, 6.2, one, 0, "linear"), (6.2, 12, two, 4, "slerp"), (12, 14, [], 0, "linear")]
    new = ("start_time", "end_time", "prompts", "transition_steps", "temporal_interpolation_method")
    old = ("startTime", "endTime", "prompts", "transitionSteps", "temporalInterpolationMethod")
    workflow = {"format": "scope-workflow", "pipelines": [{}], "prompts": two, "timeline": None}
    for data, unused in [
        (workflow | {"timeline": {"entries": [dict(zip(new, row, strict=True)) for row in rows]}}, "pipelines"),
        ({"prompts": [dict(zip(old, row, strict=True)) for row in rows], "settings": {"seed": 7}}, "settings"),
    ]:
        script = read(tmp_path, "s.scope-workflow.json", json.dumps(data))
        assert script.videos == [cw.Timeline([cw.Segment(0, "a"), cw.Segment(6.2, {"b": 0.7, "c": 0.3}, 3)], 14)]
        assert script.timed and {word.split()[0] for word in script.not_applied} == {unused, "slerp"}
    assert read(tmp_path, "s.json", json.dumps(workflow)).videos == [cw.Timeline({0: {"b": 0.7, "c": 0.3}})]


@pytest.mark.parametrize(
    "name, text",
    [
        ("s.txt", "a\nb\nc"),
        ("s.json", json.dumps({"videos": [{"prompts": ["a"]}] * 3})),
        ("s.csv", "id,prompt_index,prompt\n1,1,a\n2,1,a\n3,1,a"),
    ],
)
def test_the_limit_on_videos_holds_for_every_kind_of_file(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr("cycleworld_core.io.scripts.MAX_VIDEOS", 2)
    with pytest.raises(cw.Refusal, match="more than 2 videos"):
        read(tmp_path, name, text)


def test_unused_settings_are_named(tmp_path):
    assert read(tmp_path, "s.csv", "start,prompt,seed\n0,a,7").not_applied == {"the column seed"}
    assert read(tmp_path, "s.jsonl", '{"prompts": ["a"], "seed": 7}').not_applied == {"seed"}
    with pytest.raises(cw.Refusal, match="its own times"):
        read(tmp_path, "s.csv", TABLE, switch_every=3)


@pytest.mark.parametrize(
    "name, text, words",
    [
        ("s.csv", "start,prompt\n0,a\n\nsoon,b", "s.csv, line 4: start"),
        ("s.csv", "start,prompt\n0,a red ball, gravity", "line 2: There are more cells"),
        ("s.csv", "start,prompt\n0,a\n0,b", "line 3: Two prompts"),
        ("s.csv", "start,prompt\n0,a\n-1,b", "line 3"),
        ("s.csv", "start,prompt\n0,a\nnan,b", "line 3"),
        ("s.csv", "start,prompt\n0,a\n3,", "line 3: A prompt is empty"),
        ("s.csv", 'start,prompt\n0,"a\n3,b', "line 2: a quotation mark"),
        ("s.csv", 'start,prompt\n0,a\n"1,200",b', "line 3: 1,200 may have"),
        ("s.csv", "start;prompt\n0,0;a\n1.200;b", "line 3: 1.200 may have"),
        ("s.tsv", "start\tprompt\n0.0\ta\n1,200\tb", "line 3: 1,200 may have"),
        ("s.csv", "time,prompt\n0,a", "line 1: The header"),
        ("s.csv", "start,prompt\n2,a", "must start at 0"),
        ("s.jsonl", '{"prompts": ["a"]}\n{"prompts": [', "s.jsonl, line 2"),
        ("s.jsonl", '{"prompts": ["a"]}\n{"prompts": "a"}', "s.jsonl, line 2"),
        ("s.json", '{"segments": [{"start": 0}]}', "Expected"),
        ("s.json", '{"format": 2, "segments": []}', "later release"),
        ("s.txt", "a[3s] | [2s]", "line 1: A prompt is empty"),
        ("s.csv", "start,prompt\n0,a\n0:75,b", "line 3: start"),
        ("s.csv", "start,prompt,weight\n0,a,70%\n0,b,30", "line 3: Give all the weights"),
        ("s.csv", "id,prompt_index,prompt\n1,1,a\n1,1,b", "line 3: The video 1 already"),
        ("s.json", '{"segments": [{"start": null, "prompts": [{"text": "a"}]}]}', "start, in seconds, is empty"),
        ("s.json", '{"prompts": [{"startTime": 0, "prompts": [{"text": "a"}]}]}', "Scope"),
        pytest.param("s.json", "[" * 5000, "nested too deeply", id="deep"),
        ("s.xlsx", "PK", "Excel workbook"),
        ("s.txt", r"{\rtf1\ansi a red ball}", "rich text"),
        ("s.txt", "\n \n", "no prompts"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, text, words):
    with pytest.raises(cw.Refusal, match=words):
        read(tmp_path, name, text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_named(tmp_path, encoding):
    with pytest.raises(cw.Refusal, match="not UTF-8"):
        read(tmp_path, "s.txt", "a café", encoding)


@given(SEGMENTS)
def test_a_timeline_survives_json_and_the_playgrounds_text(parts):
    segments, start = [], 0
    for blend, quarters, fade in parts:
        segments.append(cw.Segment(start, blend, fade))
        start += quarters / 4
    timeline = cw.Timeline(segments, start)
    assert cw.Timeline.from_json(json.loads(json.dumps(timeline.to_json()))) == timeline
    again = parse_timeline(format_timeline(timeline), 99, start)
    for a, b in zip(again.segments, timeline.segments, strict=True):
        assert (a.start, a.transition) == (b.start, b.transition) and a.prompts == pytest.approx(b.prompts)


def test_a_transition_is_linear():
    timeline = cw.Timeline([cw.Segment(0, "a"), cw.Segment(2, "b", transition=4)], 10)
    assert [timeline.at(t) for t in (1, 2, 3, 6)] == [{"a": 1}, {"a": 1}, {"a": 0.75, "b": 0.25}, {"b": 1}]


def test_a_prompt_that_would_never_be_shown_is_refused(balls):
    for timeline in (cw.Timeline({0: "red", 0.1: "up", 0.2: "left"}), cw.Timeline({0: "red", 5: "up"}, 5)):
        with pytest.raises(cw.Refusal, match="never be shown"):
            timeline.check(balls)
