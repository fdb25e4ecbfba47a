"""The examples, run as a user runs them."""

import pathlib
import re
import wave

import jax
import numpy as np
import pytest
from processes import UNOPTIMISED, run
from support import assert_equal, handlers_in, lowered_for_cuda

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def test_handwriting():
    output = run("recognise.py")
    assert "implementation: " in output
    assert float(re.search(r"character error rate: ([\d.]+)% \(\d+ of 397", output)[1]) <= 6


def test_own_cell():
    output = run("own_cell.py", "--steps", "150")
    assert output.startswith("Fused") and len(re.findall(r"\.scan: [\d.]+ ms per", output)) == 2
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) >= 75


def test_the_codec_learns_and_streams():
    output = run("stream_codec.py", "--steps", "100", "--chunk", "100")
    before, after = map(float, re.search(r"([\d.]+) at first, ([\d.]+) after", output).groups())
    assert after < before / 5 and float(re.search(r"6 chunks .* most (\S+)", output)[1]) < 1e-5


def test_speech_reads_a_folder(tmp_path):
    assert "is not a folder" in run(
        "recognise.py", "--speech", tmp_path / "missing", succeeds=False
    )
    assert "has 0 training" in run("recognise.py", "--speech", tmp_path, succeeds=False)
    for digit, take in np.ndindex(2, 6):
        with wave.open(str(tmp_path / f"{digit}_tone_{take}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((9000 * np.sin(np.arange(3000) * (digit + 1))).astype("<i2").tobytes())
    output = run("recognise.py", "--speech", tmp_path, "--steps", "1", **UNOPTIMISED)
    assert "of 10 held-out words" in output


def test_speech_reads_recordings_as_people_save_them(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    from digit_data import speech
    from scipy.io import wavfile

    def chirp(rate, seconds=0.5):
        t = np.arange(int(rate * seconds)) / rate
        return 0.3 * np.sin(2 * np.pi * (200 * t + 2500 * t**2)) * np.hanning(len(t))

    for name, rate, samples in [
        ("3_me_0.wav", 8000, np.int16(32767 * chirp(8000))),
        ("3_me_5 (1).wav", 8000, np.int16(32767 * chirp(8000))),
        ("3_me_6.WAV", 16_000, np.float32(chirp(16_000))),
        ("3_me_7.wav", 44_100, np.int32(2**31 * chirp(44_100))[:, None].repeat(2, 1)),
        ("3_long_5.wav", 8000, np.float32(chirp(8000, 4))),
        ("3_none_5.wav", 8000, np.int16([])),
        ("3_silent_5.wav", 8000, np.zeros(4000, np.int16)),
        ("three.wav", 8000, np.float32(chirp(8000))),
    ]:
        wavfile.write(tmp_path / name, rate, samples)
    with wave.open(str(tmp_path / "3_me_8.wav"), "wb") as file:
        file.setparams((1, 3, 48_000, 0, "NONE", ""))
        file.writeframes((2**31 * chirp(48_000)).astype("<i4")[:, None].view("u1")[:, 1:].tobytes())
    for name, size in [("3_empty_5.wav", 0), ("3_header_5.wav", 30), ("3_cut_5.wav", 4000)]:
        (tmp_path / name).write_bytes((tmp_path / "3_me_0.wav").read_bytes()[:size])

    task = speech(tmp_path)
    ((expected, word),) = task.test
    assert word == "three" and len(task.train) == 4
    assert all(abs(frames - expected).max() < 0.05 for frames, _ in task.train)
    causes = dict(re.findall(r"skipped (\S+): it (\w+ \w+)", capsys.readouterr().err))
    assert causes == {
        "3_long_5.wav": "is longer",
        "3_none_5.wav": "has only",
        "3_silent_5.wav": "is silent",
        "three.wav": "is not",
    } | dict.fromkeys(["3_empty_5.wav", "3_header_5.wav", "3_cut_5.wav"], "is empty")


def test_the_recognisers_step_is_our_kernels_without_a_loop(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from recognise import Batch, Recogniser, nnx, optax, train_step

    model = Recogniser(40, 256, 17, nnx.Rngs(0))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))
    counts = np.ones(32, np.int32)
    batch = Batch(np.ones((32, 320, 40), np.float32), counts, np.ones((32, 30), np.int32), counts)

    def step(state, batch):
        modules = nnx.merge(graph, state)
        return train_step(*modules, batch), nnx.state(modules)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        text = lowered_for_cuda(step, state, batch)
    assert {name.split("_")[0] for name in handlers_in(text)} == {"conv", "ctc", "dropout", "rnn"}
    assert "stablehlo.while" not in text and "stablehlo.convolution" not in text


def test_policy():
    last = [int(share) for share in re.findall(r"(\d+)% at last", run("policy.py"))]
    assert len(last) == 8 and min(last) >= 90


def test_stream_torch():
    pytest.importorskip("torch")
    assert float(run("stream_torch.py").split()[-1]) < 1e-3


def test_stream_torch_loads_checkpoints_as_people_save_them(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(EXAMPLES)
    from stream_torch import Encoder, load

    def loaded(checkpoint):
        torch.save(checkpoint, tmp_path / "saved.pt")
        return load(tmp_path / "saved.pt")

    state = Encoder().state_dict()
    parallel = {f"module.{key}": value for key, value in state.items()}
    for checkpoint in (parallel, {"state_dict": state}, {"model_state_dict": parallel, "step": 1}):
        assert_equal(loaded(checkpoint), loaded(state))
    with pytest.raises(ValueError, match=r"has no .*conv\.weight.* among \['net'\]"):
        loaded({"net": state})
