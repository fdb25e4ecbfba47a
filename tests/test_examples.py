"""The examples and `python -m jax_seqops`, run as a user runs them."""

import pathlib
import re
import subprocess
import sys
import wave

import jax
import numpy as np
import pytest
from support import assert_equal, handlers_in, lowered_for_cuda

from jax_seqops.__main__ import _fault

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def run(*arguments, succeeds=True):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=EXAMPLES
    )
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout if succeeds else done.stderr


def test_handwriting():
    output = run("recognise.py")
    assert "implementation: " in output
    assert float(re.search(r"character error rate: ([\d.]+)% \(\d+ of 397", output)[1]) <= 6


def test_speech_reads_a_folder(tmp_path):
    assert "is not a folder" in run(
        "recognise.py", "--speech", tmp_path / "missing", succeeds=False
    )
    assert "has 0 training" in run("recognise.py", "--speech", tmp_path, succeeds=False)
    for digit, take in np.ndindex(2, 6):
        with wave.open(str(tmp_path / f"{digit}_tone_{take}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((9000 * np.sin(np.arange(3000) * (digit + 1))).astype("<i2").tobytes())
    assert "of 10 held-out words" in run("recognise.py", "--speech", tmp_path, "--steps", "1")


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


def test_the_self_check():
    assert run("-m", "jax_seqops").count(": ok") == 6


@pytest.mark.parametrize(
    "machine, advice",
    [
        ((12_040, "0.11.2", None, None), "install driver 580"),
        ((13_000, None, None, None), r"jax\[cuda13\]"),
        ((13_000, "0.11.2", None, None), "sees no GPU"),
        ((13_000, "0.11.2", 7.5, None), "compute capability 7.5"),
        ((13_000, "0.11.2", 9.0, "did not load"), "did not load"),
    ],
)
def test_the_self_check_says_what_to_do(machine, advice):
    assert re.search(advice, _fault(*machine))


def test_missing_kernels_give_one_warning():
    code = """
import sys
sys.modules["jax_seqops._kernels"] = None
import jax, jax_seqops as so
for rate in (0.1, 0.2):
    traced = jax.jit(lambda x: so.dropout(x, rate, jax.random.key(0))).trace(jax.numpy.ones(8))
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()
jax.jit(lambda x: so.conv1d(x, x[None], implementation="cuda")).trace(jax.numpy.ones((2, 2))).lower(
    lowering_platforms=("cuda",)
)
"""
    errors = run("-W", "always::RuntimeWarning", "-c", code, succeeds=False)
    assert errors.count("RuntimeWarning: Running slow plain JAX") == 1
    assert 'implementation="cuda" cannot run: the CUDA kernels' in errors


def test_the_persistent_cache_serves_a_second_process(tmp_path):
    code = f"""
import jax, jax_seqops as so
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
jax.monitoring.register_event_listener(lambda event, **_: print(event))

def loss(x):
    x = so.dropout(so.conv1d(x, jax.numpy.ones((2, 4, 4))), 0.5, jax.random.key(0))
    return so.ctc_loss(so.gru(so.init_rnn(jax.random.key(0), "gru", 4, 8), x)[0], [1, 2])

print(jax.jit(jax.grad(loss))(jax.numpy.ones((6, 4))).sum())
"""
    first, second = run("-c", code), run("-c", code)
    assert "cache_misses" in first and "cache_misses" not in second and "cache_hits" in second
    assert first.split()[-1] == second.split()[-1]
