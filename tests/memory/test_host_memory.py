import psutil
import pytest

from llm_recover.system.host_memory import available_bytes

FILES = {
    "0::/pod/app": ("", "memory.max", "memory.current", "", "max"),
    "4:memory:/pod/app": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
        str(1 << 62),
    ),
}


@pytest.mark.parametrize("line", FILES)
def test_the_tightest_enclosing_cgroup_counts_and_its_page_cache_is_free(tmp_path, line):
    mount, limit, usage, prefix, unlimited = FILES[line]
    for name, most in (("pod", "1000"), ("pod/app", unlimited)):
        group = tmp_path / mount / name
        group.mkdir(parents=True)
        (group / limit).write_text(most)
        (group / usage).write_text("900")
        (group / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 3\n")
    (tmp_path / "membership").write_text(f"7:cpu:/other\n{line}\n")
    assert available_bytes(tmp_path, tmp_path / "membership") == 123


def test_on_this_machine():
    assert 0 < available_bytes() <= psutil.virtual_memory().total
