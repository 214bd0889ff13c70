"""Reading the arguments of the command line."""

from rnnjax._src.cli.main import parse_arguments


def test_a_path_with_a_leading_dash_may_follow_two_dashes():
    _, arguments = parse_arguments(["train", "--out=-run", "--", "-a.yaml", "seed=1"])
    assert (arguments.config, arguments.out, arguments.overrides) == ("-a.yaml", "-run", ["seed=1"])


def test_json_may_come_before_a_command_that_has_two_dashes():
    _, arguments = parse_arguments(["--json", "predict", "--", "run", "-a.csv"])
    assert (arguments.json, arguments.file) == (True, "-a.csv")
