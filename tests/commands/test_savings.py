"""`savings` gives the paper's sums, for a trace however it was saved."""

import json
import random
from fractions import Fraction

import pytest
from typer.testing import CliRunner

from llm_recover.cli.main import app

CLEAN = """time,kind,gpus,recovery_seconds
2026-03-13 10:00:00,exit,8,1234.5
2026-03-14 22:00:00,hang,2,5
2026-03-15 10:00:00,exit,1,187.25
"""


@pytest.fixture
def savings(tmp_path):
    def savings(content, *flags):
        path = tmp_path / "trace.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = CliRunner().invoke(app, ["savings", "--json", *map(str, flags), str(path)])
        assert result.exit_code in (0, 2), result.exception
        return result.stderr if result.exit_code else json.loads(result.stdout)

    return savings


@pytest.mark.parametrize("pause", [7, 0, 100])
def test_it_agrees_with_an_exact_sum(savings, pause):
    chance = random.Random(1)
    rows = [
        (chance.choice([1, 2, 8]), Fraction(chance.randrange(60_000), 100)) for _ in range(2000)
    ]
    text = "gpus,recovery_seconds\n" + "".join(f"{g},{float(s)}\n" for g, s in rows)
    found = savings(text, *([] if pause == 7 else ["--pause", pause]))
    lost = sum(gpus * seconds for gpus, seconds in rows) / 3600
    reclaimed = sum(gpus * (seconds - pause) for gpus, seconds in rows if seconds > pause) / 3600
    assert found["lost_gpu_hours"] == pytest.approx(float(lost), rel=1e-12)
    assert found["reclaimed_gpu_hours"] == pytest.approx(float(reclaimed), rel=1e-12)
    assert (found["failures"], found["early_failures"], found["net_gpu_hours"]) == (
        2000,
        None,
        None,
    )


def test_the_cost_of_the_kv_cache_and_the_kinds(savings):
    found = savings(CLEAN, "--fleet-gpus", 10, "--kv-percent", 0.5)
    reclaimed = (8 * 1227.5 + 180.25) / 3600
    assert (found["days"], found["kv_cost_gpu_hours"]) == (2, pytest.approx(2.4))
    assert found["net_gpu_hours"] == pytest.approx(reclaimed - 2.4)
    assert found["break_even_fleet_gpus"] == pytest.approx(reclaimed / 0.24)
    assert found["by_kind"]["hang"] == {
        "failures": 1,
        "lost_gpu_hours": 10 / 3600,
        "reclaimed_gpu_hours": 0,
    }


def test_a_failure_before_the_next_shadow_waits_for_it(savings):
    rows = ["1800000047,a,1,300", "1800000000,a,1,300", "1800000010,b,1,300", "1800001000,a,1,300"]
    found = savings(
        "\n".join(["time,replica,gpus,recovery_seconds", *rows]), "--shadow-seconds", 100
    )
    assert found["reclaimed_gpu_hours"] == pytest.approx(4 * 293 / 3600)
    assert found["early_failures"] == 1
    assert found["reclaimed_gpu_hours_with_early_failures"] == pytest.approx((4 * 293 - 60) / 3600)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " | "),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace(",", ";").replace("1234.5", "1.234,5").replace("187.25", "187,25"),
        CLEAN.replace("1234.5", "1\u202f234.5"),
        CLEAN.replace("gpus,recovery_seconds", " GPUs , Recovery Seconds").replace("exit", "Exit"),
        f"Ausfälle, März,,\n,,,\n{CLEAN}\n,,,\n\n".encode("cp1252"),
        CLEAN + "Total,,11,1426.75\n",
        CLEAN.replace("2026-03-13 10:00:00", "46094.4166666667"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "".join(f",{line},\n" for line in CLEAN.splitlines()),
        CLEAN.replace("2026-03-13 10:00:00", "13.03.2026 10:00"),
        CLEAN.replace("2026-03-14 22:00:00", "3/14/2026 10:00 PM"),
        CLEAN.replace("2026-03-15 10:00:00", "2026-03-15T11:00:00+01:00"),
    ],
)
def test_a_file_as_people_save_it(savings, saved):
    assert savings(saved) == savings(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",2,5", ",two,5", "line 3: gpus must be a number"),
        (",2,5", ",2,-5", "line 3: recovery_seconds must be a number"),
        (",2,5", ",2,nan", "line 3: recovery_seconds must be a number"),
        (",2,5", ",2", "line 3: recovery_seconds must be a number"),
        (",2,5", ",2,5,5", "line 3: it has more cells than the header"),
        ("hang,2,5\n2026-03-15 10:00:00,exit,1", '"a\nb",2,5\n\n2026-03-15,exit,x', "line 6: gpus"),
        ("2026-03-14 22:00:00", "yesterday", "line 3: time must be like"),
        ("2026-03-14 22:00:00", "03/04/2026", "line 3: 03/04/2026 may have its day or its month"),
        ("gpus,", "cards,", "no line is a header"),
        ("kind,", "gpus,", "there are two columns gpus"),
        (CLEAN, "gpus;recovery_seconds\n1;5\n1;1,234", "line 3: 1,234 may have decimals"),
        (CLEAN, "PK\3\4", "it is a workbook"),
    ],
)
def test_what_is_bad_or_ambiguous_is_named(savings, old, new, message):
    assert message in savings(CLEAN.replace(old, new))


def test_the_plot_and_the_text(savings, tmp_path):
    savings(CLEAN, "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    text = CliRunner().invoke(app, ["savings", str(tmp_path / "trace.csv")]).stdout
    assert "3 failures lost 2.80 GPU-hours" in text
