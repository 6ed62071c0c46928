import pytest

from treadle import ConfigError
from treadle.automation.batch.tasks import read_tasks


@pytest.mark.parametrize(
    "text",
    [
        'prompt,repository,check\n"Fix it, ""now""\nplease",app,make test\n',
        '\ufeffPrompt;Repo;CHECK\r\n\r\n;;\r\n"Fix it, ""now""\r\nplease";app;make test',
        'Monday\n\n check \t prompt\trepository\tnotes\t\nmake test\t"Fix it, ""now""\nplease"\tapp \tlater\t\n',
        'sep=,\n,prompt,repository,check\n0, "Fix it, ""now""\nplease", app, make test\n',
        '\ufeff\r\n{"Prompt": "Fix it, \\"now\\"\\nplease", "repo": "app", "until": "make test", "id": null}\r\n\r\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(project, text):
    project.write("app/a", "")

    (task,) = read_tasks(project.write("tasks", text))

    assert (task.prompt, task.check) == ('Fix it, "now"\nplease', "make test")
    assert task.repository == str(project.root / "app")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "has no tasks"),
        ("a,b\n1,2\n", "no header row"),
        ("prompt,repository\nfix a, b,.\n", "line 2: it has more values"),
        ('prompt,repository\n"a\nb",.\n"open,.\nc,.\n', "line 4: the quotes do not match"),
        ("prompt,repository,chek\na,.,make\n", "Did you mean `check`"),
        ("prompt,repository,command\na,.,make\n", "Did you mean `check`"),
        ("prompt,repository,check,Check\na,.,x,y\n", "`check` is given twice"),
        ("id,prompt,repository\nA,a,.\na,b,.\n", "line 3: the id `a` is already used on line 2"),
        ("id,prompt,repository\n../up,a,.\n", "cannot name a folder"),
        ("prompt,repository\na,https://me:secret@example.com/a.git\n", "its URL has a password"),
        ("prompt,repository\na,ext::true\n", "not a folder or a git URL"),
        ("id,prompt,repository\nIndex.html,a,.\n", "cannot name a folder"),
        ('{"prompt": "a", "repository": "."}\n{"prompt": \n', "line 2: each line must be one JSON object"),
        ('{"prompt": "a", "repository": ".", "check": true}', "`check` must be text"),
        ("prompt,repository\né,.".encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(project, text, problem):
    with pytest.raises(ConfigError, match=problem):
        read_tasks(project.write("tasks", text))


def test_a_task_keeps_its_id_when_rows_are_added_or_repeated(project):
    before = read_tasks(project.write("tasks.csv", "prompt,repository\na,.\n"))
    after = read_tasks(project.write("tasks.csv", "prompt,repository\nb,.\na,.\na,.\n"))

    assert [task.id for task in after[1:]] == [before[0].id, f"{before[0].id}-2"]
