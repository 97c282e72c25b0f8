"""The benchmark's tables draw the right conclusions from a run's records."""

from benchmarks import report
from benchmarks.cases import OURS, PASSES


def record(name, suite="grid", **speeds):
    """Each contender has a speed for each pass. A negative one stands for a wrong result."""

    def cell(pass_name, speed):
        milliseconds = (3500 if pass_name == "train" else 1000) / abs(speed)
        status = "ok" if speed > 0 else "wrong"
        return {"status": status, "reason": "", "tflops": abs(speed), "milliseconds": milliseconds}

    results = {
        OURS if contender == "ours" else contender: {
            p: cell(p, s) for p, s in zip(PASSES, pair, strict=False)
        }
        for contender, pair in speeds.items()
    }
    return {"suite": suite, "case": {"name": name}, "shape": "1", "results": results}


def lines(*records):
    text = report.render({"environment": {}, "records": list(records)})
    return [" ".join(line.split()) for line in text.splitlines()]


def test_table_gives_the_geometric_mean_and_the_minimum():
    found = lines(record("a", ours=[800], cudnn=[100]), record("b", ours=[100], cudnn=[200]))
    assert {"cases compared 2 / -", "geometric mean 2.00 / -", "minimum 0.50 / -"} <= set(found)


def test_the_best_peer_is_chosen_for_each_pass_among_other_libraries_that_were_right():
    found = lines(
        record("a", ours=[400, 400], cudnn=[100, 500], fa3=[200, -900], plain=[800, 800]),
        record("b", ours=[400, 400], cudnn=[50, 40], fa3=[25, 80]),
    )
    assert "a 1 400 / 400 100 / 500 200 / wrong (900) 800 / 800" in "\n".join(found)
    assert next(line for line in found if line.startswith("geometric mean")).endswith("4.00 / 2.00")
    assert next(line for line in found if line.startswith("minimum")).endswith("2.00 / 0.80")
    assert found[-2:] == ["a peer wins shape pass peer our speed of its", "a 1 train cudnn 0.800"]


def test_a_run_without_a_defeat_says_so():
    assert lines(record("a", ours=[2, 2], cudnn=[1, -3]))[-1] == "No peer wins any of the 1 passes compared."


def test_the_deterministic_table_compares_backward_times():
    found = lines(
        record("a", "deterministic", ours=[1000, 500], plain=[1000, 700]),
        record("b", "deterministic", ours=[1000, -500], plain=[1000, 700]),
    )
    assert "a 1 1000 / 500 1000 / 700 6.000 4.000 1.50 1.40" in found
    assert found[-1] == "maximum 1.50 1.40"
