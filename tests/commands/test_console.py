"""What the commands print."""

from llm_recover.system.console import print_table


def test_a_piped_table_has_one_line_for_each_row(capsys):
    print_table(["name", "model"], [["a" * 100, "[red]b\n" + "c" * 100]])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines == [["NAME", "MODEL"], ["a" * 100, "[red]b\\n" + "c" * 100]]
