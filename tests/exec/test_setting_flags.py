import pytest

from treadle.base.config.settings import Settings
from treadle.frontends.cli.main import subcommand


def test_every_setting_has_a_flag_and_the_help_lists_only_the_common_ones():
    parser, _ = subcommand("exec")
    assert vars(parser.parse_args([])).keys() >= set(Settings.__struct_fields__)
    assert "--idle-timeout" not in parser.format_help()


def test_a_number_a_switch_and_a_table_take_effect(project, server):
    server.replies("done")
    flags = "--until-rounds", 1, "--checkpoints", "false", "--env", '{WORD = "given"}'

    done = project.treadle("exec", *flags, "--until", "echo is $WORD; false", "go")

    assert done.returncode == 3 and "round 1 of 1" in done.stderr and "is given" in done.stderr, done.stderr


@pytest.mark.parametrize(("flag", "problem"), [("--until-rounds", "must be a whole number"), ("--env", "TOML table")])
def test_a_bad_value_is_refused_with_its_cause(project, flag, problem):
    done = project.treadle("exec", flag, "A=b", "go")

    assert done.returncode == 2 and problem in done.stderr
