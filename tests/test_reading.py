"""Pictures, clips, tables and captions, as people have them."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cycleworld_core.domains.custom.datasets import moments, read_dataset
from cycleworld_core.errors import Refusal
from cycleworld_core.io.states import Columns, read_actions, read_recording, read_states
from cycleworld_core.io.video import read_pictures
from cycleworld_core.models.vocabulary import Vocabulary, VocabularyConfig

STATES = np.random.default_rng(0).normal(size=(60, 2))


def grey(level, size=(32, 16)):
    return Image.new("RGB", size, (level,) * 3)


def clip(path, levels=(100,) * 32, times=None, rate=16, form=None):
    """A grey picture for each level, at these times in seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", form) as file:
        stream = file.add_stream("libx264", rate, {"crf": "1", "g": "10"}, width=32, height=16)
        stream.codec_context.time_base = Fraction(1, 3600)
        for n, level in enumerate(levels):
            frame = av.VideoFrame.from_image(grey(level))
            frame.pts, frame.time_base = round(3600 * (times[n] if times else n / rate)), Fraction(1, 3600)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def levels(pictures, step=50):
    return [step * round(picture.mean() / step) for picture in pictures]


def test_a_picture_lasts_until_the_next_one_starts(tmp_path):
    clip(tmp_path / "a.mkv", [0, 150, 150, 150], [0, 2, 2 + 1 / 30, 2 + 2 / 30], rate=30)
    assert levels(read_pictures(tmp_path / "a.mkv", fps=16)) == [0] * 32 + [150] * 2


@pytest.mark.parametrize("ending", ["gif", "webp", "png"])
def test_an_animation_keeps_its_durations(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    grey(0).save(path, save_all=True, append_images=[grey(100), grey(200)], duration=[1000, 100, 2000])
    assert levels(read_pictures(path, fps=16)) == [0] * 16 + [100] * 2 + [200] * 32


def test_stills_look_as_a_viewer_shows_them(tmp_path):
    Image.fromarray(np.full((16, 16), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (16, 16), (255, 0, 0, 0)).save(tmp_path / "hidden.png")
    Image.new("LA", (16, 16), (0, 128)).save(tmp_path / "half.png")
    grey(100).save(tmp_path / "one.gif", duration=500)
    for name, level in {"deep.png": 100, "hidden.png": 255, "half.png": 127, "one.gif": 100}.items():
        (picture,) = read_pictures(tmp_path / name, fps=16)
        assert (picture == level).all(), name


def test_a_tiled_heic_is_read_whole(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    ramp = np.linspace(0, 255, 192).astype(np.uint8)[None, :, None].repeat(128, 0).repeat(3, 2)
    heif.from_pillow(Image.fromarray(ramp)).save(tmp_path / "a.HEIC", quality=90, tile_size=64)
    assert b"grid" in (tmp_path / "a.HEIC").read_bytes()
    (picture,) = read_pictures(tmp_path / "a.HEIC", fps=16)
    assert np.abs(picture.astype(int) - ramp).max() < 8


def test_hdr_reference_white_is_white(tmp_path):
    """BT.2408 puts reference white at 58% of the PQ signal, and a grey card at 38%. Unmapped, both are grey."""
    signal = np.array([0.38, 0.58]).repeat(32)[None, :, None].repeat(16, 0).repeat(3, 2)
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", 16, width=64, height=16, pix_fmt="yuv420p10le")
        frame = av.VideoFrame.from_ndarray((65535 * signal).astype(np.uint16), "rgb48le")
        frame = frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)
        for tagged in (stream.codec_context, frame):
            tagged.color_trc, tagged.color_primaries, tagged.colorspace, tagged.color_range = 16, 9, 9, 1
        file.mux([*stream.encode(frame), *stream.encode()])
    (picture,) = read_pictures(tmp_path / "a.mkv")
    assert 100 < picture[8, 8, 0] < 125 and picture[8, 56, 0] > 245


@pytest.mark.parametrize(
    "text", ["1.5,2\n-3,4e0\n", "\ufeffangle;rate\r\n1,5;2\r\n\r\n-3;4\r\n", 'x1\tx2\n"1.5"\t2\n-3\t4']
)
def test_a_table_of_states_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "s.csv").write_bytes(text.encode())
    assert read_states(tmp_path / "s.csv")[0].tolist() == [[1.5, 2], [-3, 4]]


@pytest.mark.parametrize("index", [False, True])
def test_the_header_and_index_that_pandas_writes_are_no_states(tmp_path, index):
    pd.DataFrame(STATES).to_csv(tmp_path / "s.csv", index=index)
    np.testing.assert_array_equal(read_states(tmp_path / "s.csv"), [STATES])


@pytest.mark.parametrize(
    "marks",
    [
        {"Time (s)": np.arange(60) % 30 / 10},
        {"episode": ["b"] * 30 + ["a"] * 30, "timestamp": pd.date_range("2024", periods=60, freq="s")},
        {"done": np.arange(60) % 30 == 29},
    ],
)
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_header_tells_states_from_actions_times_and_episodes(tmp_path, marks, ending):
    table = pd.DataFrame({"x": STATES[:, 0], **marks, "action": np.arange(60), "T": STATES[:, 1]})
    getattr(table, f"to_{ending}")(path := tmp_path / f"s.{ending}", index=False)
    first, second = read_recording(path).trajectories
    np.testing.assert_array_equal([first.states, second.states], STATES.reshape(2, 30, 2))
    assert second.actions.ravel().tolist() == list(range(30, 59))


def test_the_last_row_of_an_episode_needs_no_action(tmp_path):
    (tmp_path / "s.csv").write_text("t,x,action\n0,1,7\n1,2,\n0,3,8\n1,4,\n")
    assert [run.actions.tolist() for run in read_recording(tmp_path / "s.csv").trajectories] == [[[7]], [[8]]]


def test_tables_are_aligned_by_their_headers(tmp_path):
    table = pd.DataFrame({"x": STATES[:, 0], "y": STATES[:, 1], "torque": 0.5})
    table.to_csv(tmp_path / "a.csv", index=False)
    table[["torque", "y", "x"]].to_csv(tmp_path / "b.csv", index=False)
    data = read_dataset(tmp_path, columns=Columns(actions=("torque",)))
    np.testing.assert_array_equal([list(episode.observations(None)) for episode in data.episodes], [STATES] * 2)
    assert data.actions.mean == (0.5,)
    np.testing.assert_array_equal(read_states(tmp_path / "b.csv", ("x", "y")), [STATES])


def test_an_archive_is_cut_where_its_episodes_end(tmp_path):
    ends = np.arange(60) == 24
    np.savez(tmp_path / "a.npz", observations=STATES, actions=np.arange(60) % 3, terminals=ends, rewards=ends)
    data = read_dataset(tmp_path / "a.npz")
    assert [episode.count() for episode in data.episodes] == [25, 35] and data.actions.choices == (0, 1, 2)
    assert data.episodes[1].actions().ravel().tolist() == [n % 3 for n in range(25, 59)]
    assert "rewards" in data.found.notes[0]
    assert read_actions(tmp_path / "a.npz").shape == (60, 1)


LAYOUTS = {
    "metadata.jsonl": {"metadata.jsonl": '{"file_name": "videos/a.MTS", "text": "calm, sea"}\n'},
    "metadata.csv": {"metadata.csv": 'file_name,caption\nvideos/a.MTS,"calm, sea"\n'},
    "lists": {"videos.txt": "videos\\a.MTS\r\n", "prompt.txt": "calm, sea\r\n"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_gives_its_clips_and_captions_and_names_the_rest(tmp_path, layout):
    clip(tmp_path / "elsewhere" / "a.MTS", form="mpegts")
    clip(tmp_path / "data" / "short.mp4", [0] * 8)
    (tmp_path / "data" / "videos").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "data")
    for name, text in {**LAYOUTS[layout], "training.json": "{}"}.items():
        (tmp_path / "data" / name).write_text(text)
    data = read_dataset(tmp_path / "data")
    assert [(episode.caption, episode.count()) for episode in data.episodes] == [("calm, sea", 32)]
    assert len(data.found.notes) == 2 and "training.json" in data.found.notes[0] and "short.mp4" in data.found.notes[1]


def test_a_clip_with_actions_keeps_its_own_pictures(tmp_path):
    clip(tmp_path / "a.mp4", [0] * 45, rate=30)
    np.save(tmp_path / "a.npy", STATES[:45])
    data = read_dataset(tmp_path)
    assert (data.fps, data.episodes[0].count(), data.actions.size) == (30, 45, 2)


def test_each_chinese_character_is_a_word_but_not_in_stored_worlds():
    new, old = (Vocabulary(VocabularyConfig.of(["平静的海", "red 球"], characters)) for characters in (True, False))
    reading = new.read("海很平静", True)
    assert set(reading.text.split()) == set("海平静") and reading.ignored == ("很",)
    assert new.read(reading.text, True).text == reading.text
    assert old.read("平静的海", True).text == "平静的海"


def lerobot(root, camera):
    """Two episodes in one table and one video. Picture n has the level 4n, and so has its state."""
    numbers = np.arange(55)
    table = {
        "episode_index": (numbers >= 25).astype(int),
        "frame_index": np.where(numbers < 25, numbers, numbers - 25),
        "observation.state": [np.float32([4 * n, 1]) for n in numbers],
        "action": [np.float32([n, -n]) for n in numbers],
    }
    episodes = {"episode_index": [0, 1], "length": [25, 30], "tasks": [["lift it"], ["drop it"]]}
    episodes |= {
        f"{part}/{n}_index": 0 for part in ("data", "videos/observation.images.top") for n in ("chunk", "file")
    }
    episodes["videos/observation.images.top/from_timestamp"] = [0.0, 25 / 30]
    if camera == "video":
        clip(root / "videos/observation.images.top/chunk-000/file-000.mp4", 4 * numbers, rate=30)
    else:
        files = [io.BytesIO() for _ in numbers]
        for n, file in enumerate(files):
            grey(4 * n).save(file, "PNG")
        table["observation.images.top"] = [{"bytes": file.getvalue(), "path": "frame.png"} for file in files]
    for folder, columns in {"data": table, "meta/episodes": episodes}.items():
        (root / folder / "chunk-000").mkdir(parents=True)
        pd.DataFrame(columns).to_parquet(root / folder / "chunk-000" / "file-000.parquet")
    kinds = {"observation.images.top": camera, "observation.state": "float32", "action": "float32"}
    info = {
        "codebase_version": "v3.0",
        "fps": 30,
        "features": {key: {"dtype": dtype} for key, dtype in kinds.items()},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    (root / "meta" / "info.json").write_text(json.dumps(info))


@pytest.mark.parametrize("camera", ["video", "image"])
def test_a_lerobot_episode_keeps_its_pictures_states_and_actions_together(tmp_path, camera):
    lerobot(tmp_path, camera)
    data = read_dataset(tmp_path)
    second, expected = data.episodes[1], list(range(100, 220, 4))
    assert (data.fps, second.caption) == (30, "drop it")
    np.testing.assert_allclose([x.mean() for x in second.observations(None)], expected, atol=1.5)
    assert second.actions()[:, 0].tolist() == list(range(25, 55))
    states = read_dataset(tmp_path, columns=Columns(("observation.state",))).episodes[1]
    assert [x[0] for x in states.observations(None)] == expected
    with pytest.raises(Refusal, match="no feature 'wrist'"):
        read_dataset(tmp_path, columns=Columns(("wrist",)))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([0, 1e9]))
def test_moments_of_pieces_are_those_of_the_whole(lengths, offset):
    pieces = [offset + STATES[10 * n : 10 * n + length] for n, length in enumerate(lengths)]
    whole = np.concatenate(pieces)
    np.testing.assert_allclose(moments(pieces), [whole.mean(0), whole.std(0)], rtol=1e-6)
