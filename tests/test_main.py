"""`python -m jaxlsq`."""

import re

import numpy as np
import pytest

from jaxlsq import Status
from jaxlsq.__main__ import main

SHAPE = (6, 16, 3)


def table(text):
    """The printed rows, as method -> (ms, fits per second, error, status)."""
    rows = re.findall(r"^(\w+) +([\d.]+) +([\d,]+) +(\S+)  (.+)$", text, re.MULTILINE)
    return {
        method: (float(ms), float(rate.replace(",", "")), float(error), status)
        for method, ms, rate, error, status in rows
    }


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, argv)))
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_random_batch_is_fitted_by_each_chosen_method(capsys):
    assert main(["--shape", "6x16x3", "--dtype", "float64", "--methods", "auto", "cholesky"]) == 0
    out, err = capsys.readouterr()
    rows = table(out)
    assert list(rows) == ["auto", "cholesky"]
    for ms, rate, error, status in rows.values():
        assert 6e3 / rate == pytest.approx(ms, abs=0.01, rel=0.01)
        assert error < np.sqrt(np.finfo(float).eps)
        assert status == "6 OK"
    assert "X 6x16x3, y 6x16, float64" in out
    assert "passed" in out
    assert "[2/2]" in err


def test_file_keeps_its_precision_and_counts_each_status(tmp_path, capsys):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal(SHAPE), rng.integers(100, size=SHAPE[:2])
    X[0, 5, 1] = np.nan
    X[2, :, 2] = X[2, :, 0]
    X[3] *= [1e-12, 1, 1e9]
    np.savez_compressed(tmp_path / "data.npz", X=np.asfortranarray(X, ">f8"), y=y)
    assert main([str(tmp_path / "data.npz"), "--methods", "auto"]) == 0
    out = capsys.readouterr().out
    *_, error, status = table(out)["auto"]
    assert error < 1e-12
    assert status == f"4 OK, 1 {Status.RANK_DEFICIENT.name}, 1 {Status.INVALID_DATA.name}"
    assert "worst of 5 problems" in out


def test_file_with_no_finite_problem_is_reported_not_checked(tmp_path, capsys):
    np.savez(tmp_path / "data.npz", X=np.full(SHAPE, np.inf), y=np.ones(SHAPE[:2]))
    assert main([str(tmp_path / "data.npz"), "--methods", "auto"]) == 0
    out = capsys.readouterr().out
    assert table(out)["auto"][-1] == "6 INVALID_DATA"
    assert "not checked" in out


def test_wrong_gradient_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr("jaxlsq.rss_gradient", lambda coef, X, y: X.T @ (X @ coef - y))
    assert main(["--shape", "6x16x3", "--dtype", "float64", "--methods", "auto"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.ones((4, 2)), "y": np.ones(4)}, r"no array is named X \(found: x, y\)"),
        ({"X": np.ones((4, 2))}, "no array is named y"),
        ({"X": np.array([[1.0, None]]), "y": np.ones(1)}, "X is not an array of numbers"),
        ({"X": np.ones((1, 2)), "y": np.array(["1.5"])}, "y holds <U3, not numbers"),
        ({"X": np.ones((0, 2)), "y": np.ones(0)}, "X is empty"),
        ({"X": np.ones((4, 2)), "y": np.ones(5)}, r"(?=.*\b4\b)(?=.*\b5\b)"),
        ({"X": np.ones((3, 4, 2)), "y": np.ones((7, 4))}, r"(?=.*\b3\b)(?=.*\b7\b)"),
        ({"X": np.ones(4), "y": np.ones(4)}, r"\bX\b"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(tmp_path, capsys, arrays, cause):
    path = tmp_path / "data.npz"
    np.savez(path, **arrays)
    assert re.search(cause, refusal(capsys, path).partition(f"{path}: ")[2])


def test_unreadable_files_are_refused_with_the_cause(tmp_path, capsys):
    assert "No such file" in refusal(capsys, tmp_path / "absent.npz")
    np.save(tmp_path / "one.npy", np.ones(3))
    np.savez(tmp_path / "whole.npz", X=np.ones((40, 2)), y=np.ones(40))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:500])
    (tmp_path / "table.csv").write_text("x,y\n1,2\n")
    for name in ["one.npy", "cut.npz", "table.csv"]:
        assert "not an .npz archive" in refusal(capsys, tmp_path / name)


@pytest.mark.parametrize("shape", ["32x3", "0x32x3", "1e5x32x3", "10x32x-3"])
def test_bad_shape_is_refused_with_an_example(capsys, shape):
    assert "such as 50000x32x3" in refusal(capsys, "--shape", shape)


@pytest.mark.parametrize("shape", ["99999999x9999x999", f"1x{10**400}x1"], ids=["huge", "absurd"])
def test_a_shape_beyond_memory_is_refused_in_one_line(capsys, shape):
    (line,) = refusal(capsys, "--shape", shape).splitlines()
    assert "GB of memory" in line


def test_a_file_that_broadcasts_beyond_memory_is_refused_in_one_line(tmp_path, capsys):
    X, y = np.ones((40_000, 1, 200, 1), "f4"), np.ones((1, 40_000, 200), "f4")
    np.savez_compressed(tmp_path / "data.npz", X=X, y=y)
    (line,) = refusal(capsys, tmp_path / "data.npz").splitlines()
    assert "GB of memory" in line


def test_running_out_of_memory_is_reported_in_one_line(monkeypatch, capsys):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("jaxlsq.__main__._compile", exhausted)
    (line,) = refusal(capsys, "--shape", "6x16x3").splitlines()
    assert "not enough memory" in line


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_a_dtype_that_cannot_hold_the_file_is_refused(tmp_path, capsys, scale):
    np.savez(tmp_path / "data.npz", X=np.full((4, 2), scale), y=np.ones(4))
    reason = refusal(capsys, tmp_path / "data.npz", "--dtype", "float32")
    assert "X is beyond the range of float32" in reason


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "x_scale", "y_scale"),
    [
        ("f4", 1e-25, 1e-25),
        ("f4", 1e25, 1e25),
        ("f4", 1e-15, 1e15),
        ("f8", 1e200, 1e200),
        ("f8", 1e-200, 1e-200),
    ],
)
def test_units_change_nothing(tmp_path, capsys, dtype, x_scale, y_scale):
    rng = np.random.default_rng(0)
    X, y = x_scale * rng.standard_normal(SHAPE), y_scale * rng.standard_normal(SHAPE[:2])
    np.savez(tmp_path / "data.npz", X=X.astype(dtype), y=y.astype(dtype))
    assert main([str(tmp_path / "data.npz"), "--methods", "qr"]) == 0
    out = capsys.readouterr().out
    *_, error, status = table(out)["qr"]
    assert 0 < error < 1000 * np.finfo(dtype).eps
    assert status == "6 OK"
    assert "passed" in out
